"""gpt-oss's headers, as it garbles them."""

import re

import pytest

from tercet_engine import Chat, Reasoning, Text, ToolCallDelta, open_engine
from tercet_engine.formats.harmony import HarmonyReply
from tercet_engine.formats.known_formats import CALL_FORMATS, HARMONY_ANSWERS, HARMONY_REASONING
from tercet_engine.types.pieces import merged
from tests.chat_formats import UNLISTED
from tests.engine.formats.test_parser import OSLO, TOOLS
from tests.helpers import complete
from tests.support.scripted import saying, write_model_for

NEXT = "<|end|><|start|>assistant"
THINKS, SAYS = "<|channel|>analysis<|message|>Hm.", "<|channel|>final<|message|>Yes."
HM, YES, CITY = Reasoning("Hm."), Text("Yes."), OSLO.arguments
QUOTE = f"```\n<|start|>assistant<|channel|>commentary to=functions.weather<|message|>{CITY}\n```"
REPLIES = {
    f"{THINKS}{NEXT}{SAYS}<|end|>": [HM, YES],
    f"<|channel|>??{NEXT}{THINKS}{NEXT}{SAYS}": [HM, YES],
    f"<|channel|>commentary?commentary?{NEXT}{SAYS}": [YES],
    f"<|channel|>Hm.{NEXT}{SAYS}": [HM, YES],
    f"<|channel|>thought<|message|>Hm.{NEXT}<|channel|>answer<|message|>Yes.": [HM, YES],
    f"<|channel|>analysis Hm.{NEXT}<|channel|>finalYes.": [HM, YES],
    f"<|channel|>commentary to=assistant<|channel|>analysis?<|message|>Hm.<|end|>{SAYS}": [HM, YES],
    f"{THINKS}{SAYS}": [HM, YES],
    f"{THINKS}<|end|><|start|>final<|message|>Yes.": [HM, YES],
    f"{THINKS}{NEXT}<|message|>Yes.": [HM, YES],
    f"{THINKS}{NEXT}Yes.": [HM, YES],
    "<|channel|>final <|constrain|>text<|message|><|message|>Yes.": [YES],
    "<|channel|><|channel|>Finalx<|message|>Yes.": [YES],
    "final<|message|>Yes.": [YES],
    f"{THINKS}<|end|>assistant final<|message|>Yes.": [HM, YES],
    f"{THINKS}<|end|>assistantfinal<|message|>Yes.": [HM, YES],
    f"{THINKS}<|end|>commentary to=functions.weather<|message|>{CITY}": [HM, OSLO],
    f"assistant to=functions.weather<|channel|>commentary<|message|>{CITY}": [OSLO],
    f"{SAYS}<|end|><|start|>user<|message|>Thanks.": [YES],
    f"<|channel|>commentary? to=functions.weather<|channel|>json<|message|>{CITY}": [OSLO],
    f"{THINKS}<|channel|>final to=functions.weather <|constrain|>j<|message|>{CITY}": [HM, OSLO],
    f"<|channel|>commentary to=functions.nobody<|message|>{CITY}": [Text(CITY)],
    "<|channel|>analysis to=python code<|message|>print(1)": [Text("print(1)")],
    ' to=functions.weather<|channel|>commentary<|message|>{"city": }': [Text('{"city": }')],
    "<|channel|>final<|message|>Set to=functions.weather": [Text("Set to=functions.weather")],
    f"<|channel|>final<|message|>{QUOTE}": [Text(QUOTE)],
}


def read(chunks, cut_off=False):
    reply = HarmonyReply(HARMONY_REASONING, CALL_FORMATS["harmony"], TOOLS, HARMONY_ANSWERS)
    parser = reply.parser()
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    events += parser.finish(cut_off=cut_off)
    return merged(event for event in events if not isinstance(event, ToolCallDelta))


@pytest.mark.parametrize(("text", "expected"), REPLIES.items(), ids=range(len(REPLIES)))
def test_a_garbled_header_leaves_no_markup_and_loses_no_message(text, expected):
    assert read([text]) == read(text) == expected
    tokens = re.findall(r"<\|\w+\|>|\w+|.", text, re.DOTALL) if QUOTE not in text else []
    for length in range(2, len(tokens)):
        shown = [part.text for part in read(tokens[:length], cut_off=True) if type(part) is Text]
        assert not re.search(r"<\||analysis|commentary|final|assistant", "".join(shown))


async def test_the_engine_reads_a_garbled_header(tmp_path):
    tokenizer = write_model_for(tmp_path, UNLISTED["channels"])
    async with open_engine(tmp_path) as engine:
        with saying(
            tokenizer, f"<|channel|>??{NEXT}{THINKS}{NEXT}<|channel|>final?<|message|>Yes."
        ):
            reply = await complete(engine, Chat([{"role": "user", "content": "Is it?"}]))
    assert reply.parts == [HM, YES]
