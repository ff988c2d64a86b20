"""`tercet chat`."""

import os
import signal
import socket
import subprocess
import sys

from tests import forking

CHAT = [sys.executable, "-m", "tercet_server", "chat", "--temperature", "0"]


def test_a_piped_conversation_keeps_its_history(smol_server):
    lines = "My name is Ada.\nWhat is my name?\n/new\nWhat is the capital of France?\n"
    url = f"http://127.0.0.1:{smol_server.port}/v1/"
    command = [*CHAT, "--url", url, "--max-tokens", "12"]
    assert forking.output_of(*command[1:], input=lines).endswith(
        "\nThe capital of France is Paris.\n"
    )
    first, second, third = smol_server.events("request")[-3:]
    assert second["prompt_tokens"] > first["prompt_tokens"] + first["completion_tokens"]
    assert third["prompt_tokens"] < second["prompt_tokens"]


def test_ctrl_c_stops_the_reply_and_not_the_program(smol_server):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    variables = os.environ | {"TERCET_PORT": str(smol_server.port)}
    with subprocess.Popen(CHAT, env=variables, **pipes) as chat:
        chat.stdin.write(b"Write a very long story about a lighthouse.\n")
        chat.stdin.flush()
        assert os.read(chat.stdout.fileno(), 1)
        chat.send_signal(signal.SIGINT)
        output, notes = chat.communicate(b"/new\nWhat is the capital of France?\n")
    assert (chat.returncode, notes) == (0, b"[stopped: cancelled]\n")
    assert output.endswith(b"Paris.\n")
    assert smol_server.events("request")[-2]["outcome"] == "cancelled"


def test_no_server_is_one_clear_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = [*CHAT, "--port", str(closed.getsockname()[1])]
        done = forking.run(command)
    assert done.returncode == 1
    assert done.stderr.endswith("is `tercet serve` running?\n")
    assert done.stderr.count("\n") == 1


def test_one_prompt_from_the_command_line_and_help(smol_server):
    def run(*words, piped):
        command = [*CHAT, "--port", str(smol_server.port), *words]
        done = forking.run(command, piped)
        assert done.returncode == 0, done.stderr
        return done

    assert run("What is the capital of France?", piped="/help").stdout.endswith("Paris.\n")
    assert "Rome" in run("What is the capital of", "-", piped="Italy?").stdout
    helped = run(piped="/help\n/nwe\n")
    assert ("/new" in helped.stdout, helped.stderr.startswith("/nwe is not")) == (True, True)


def test_a_closed_pipe_or_input_that_is_not_text_gives_no_traceback(smol_server):
    command = [*CHAT, "--port", str(smol_server.port), "Say hello.", "-"]
    variables = os.environ | {"PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(command, input=b"caf\xe9", capture_output=True, env=variables)
    assert (done.returncode, done.stderr.startswith(b"error: 'utf-8' codec can't")) == (1, True)
    unread, output = os.pipe()
    os.close(unread)
    done = subprocess.run(command, input=b"", stdout=output, stderr=subprocess.PIPE)
    os.close(output)
    assert (done.returncode, done.stderr) == (141, b"")
