"""`tercet run`, and the line editing that `tercet chat` has too."""

import os
import pty
import select
import signal
import sys

from tests import forking

RUN = [sys.executable, "-m", "tercet_server", "run", "--temperature", "0"]


def test_one_prompt_needs_no_server_and_a_bad_model_is_one_line(smol, minilm):
    assert forking.output_of(*RUN[1:], smol, "What is the capital of France?").endswith("Paris.\n")
    done = forking.run([*RUN, minilm, "Hi"])
    assert (done.returncode, done.stderr.count("\n"), "cannot chat" in done.stderr) == (1, 1, True)


def test_a_terminal_has_pasting_history_a_system_message_and_ctrl_c(tiny, tmp_path):
    # It shows what it was asked, in place of a reply, unless the last message is "go".
    (template := tmp_path / "template.jinja").write_text(
        "{% if messages[-1].content not in ('go', '1729') %}"
        "{{ raise_exception(messages | map(attribute='content') | list | tojson) }}{% endif %}"
        "{{ messages[-1].content }}"
    )
    flags = ["--chat-template", template, "--defaults", '{"repetition_penalty": 0.01}']
    ours, theirs = pty.openpty()
    variables = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)

    def expect(text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen[-300:]
            seen += os.read(ours, 1)

    def enter(keys, answer):
        expect("\x1b[?2004h")  # it has turned bracketed paste on, for the next message
        os.write(ours, f"{keys}\r".encode())
        expect(answer)

    command = [*RUN, tiny, *flags, "--max-tokens", "100000"]
    with forking.Process(command, env=variables, **streams) as run:
        try:
            enter("ac\x1b[Db", '["abc"]')
            enter("\x1b[200~one\r/quit\x1b[201~\x1b\rthree", r'["one\n/quit\nthree"]')
            enter("x", '["x"]')
            enter("/system Be brief.", "is set")
            enter("\x1b[A" * 2, r'["Be brief.\n\nx"]')
            enter("/system", "is removed")
            enter('"""a', "a")
            enter('b"""', r'"a\nb"]')
            enter("go", "\x1b[?2004l")
            for _ in range(200):  # of a reply that does not end
                assert os.read(ours, 1)
            run.send_signal(signal.SIGINT)
            expect("[stopped: cancelled]")
            enter("more", '["go", ')
            enter("/bye", "")
            assert run.wait(60) == 0
        finally:
            run.kill()
            for descriptor in ours, theirs:
                os.close(descriptor)
    assert (tmp_path / "tercet/history").stat().st_mode & 0o777 == 0o600
