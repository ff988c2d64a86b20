from tercet_server.cli import main

main()
