"""The HTML that a text becomes, and the route and the process that make it."""

import re
import unicodedata
from collections import Counter
from html.parser import HTMLParser
from urllib.parse import unquote

import psutil
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_server.ui.markdown import MarkdownRenderer
from tercet_server.ui.routes import MAX_MARKDOWN_CHARACTERS
from tests.helpers import until
from tests.server.harness import answer, bearer, chat, post, serving

ROUTE = "/ui/markdown"
RENDERER = MarkdownRenderer()


def html_of(text):
    html = "".join(block["html"] for block in RENDERER.render(text))
    html = re.sub(r' (tabindex|target|rel)="[^"]*"', "", html)
    return re.sub(r"(?<=>)\n(?=<(?!span))", "", html)


def outline(text):
    """With each formula as its source, in ⟨⟩ if it is inline and in ⟦⟧ if not."""
    html = re.sub(r'(?s)<math display="inline" alttext="(.*?)".*?</math>', r"⟨\1⟩", html_of(text))
    return re.sub(r'(?s)<math display="block" alttext="(.*?)".*?</math>', r"⟦\1⟧", html)


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("# A *b*\nc\n===", "<h3>A <em>b</em></h3><h3>c</h3>"),
        ("__a__ **b *c*** ~~d~~", "<strong>a</strong> <strong>b <em>c</em></strong> <s>d</s>"),
        (
            "**A**pple, (*a*) **b**/**c**",
            "<strong>A</strong>pple, (<em>a</em>) <strong>b</strong>/<s",
        ),
        (
            "**/health** **.env** **a/**",
            "<strong>/health</strong> <strong>.env</strong> <strong>a/<",
        ),
        ("这是**3个**词, **x2**", "这是<strong>3个</strong>词, <strong>x2</strong>"),
        ("a:\n- b\n  - c\n\n- d", "<ul><li><p>b</p><ul><li>c</li></ul></li><li><p>d</p>"),
        ("3. a\n\n   b\n4. c", '<li value="3"><p>a</p><p>b</p></li><li value="4"><p>c</p>'),
        ("> a\n> b\n\n---", "<blockquote><p>a<br>\nb</p></blockquote><hr>"),
        ("a | b\n--|-:\n1<br>2 | 3 \\| 4", '<td>1\n2</td><td class="right">3 | 4</td>'),
        ("1. a\n   ```\n   b:\n\n     c", "<code>b:\n\n  c</code>"),
        ("````\n```\n````\nd", "<code>```</code></pre></figure><p>d</p>"),
        ("a\n\n    *b*\n\nc", "<code>*b*</code></pre></figure><p>c</p>"),
        ("```Python\nif a", '<span class="k">if</span> <span class="n">a</span>'),
        ("```unheard-of\nif a", "<span>unheard-of</span></figcaption><pre><code>if a</code>"),
        ("[a](https://x.test/b_(c)).", '<a href="https://x.test/b_(c)">a</a>.'),
        ("(https://x.test/a).", ">https://x.test/a</a>)."),
        ("[a]\n\n[a]: https://x.test", '<a href="https://x.test">a</a>'),
        ("![a](https://x.test/a.png)", '<a href="https://x.test/a.png">a</a>'),
    ],
)
def test_markdown_becomes_html_whatever_its_line_endings(text, html):
    assert html in html_of(text)
    assert html_of(text.replace("\n", "\r\n")) == html_of(text)


@pytest.mark.parametrize(
    "text",
    [
        "2 * 3 * 4, a_b_c, main.py",
        "a**2 + b**2 = c**2",
        "2*3*4, x*y + y*z and (a+b)*(c+d)*(e+f)",
        "It costs $5 and $10, or $5-$10, or 5 $ or 6 $.",
        "echo $HOME/$USER and $a or $b",
        "[a](javascript:b) [c](/admin)",
        "revenue ($) and the cost ($)",
        "20$, the hat is 15$",
        "Was $20, now 15$.",
        "5 $ (net) or 6 $ (gross)",
        'Use "$@" or "$*", $_GET[a].$_POST[b], echo $$ and kill $$',
        '2*π*r, 长*宽*高, ^.*foo.*, a/**/b/**/c, __name__ == "__main__"',
        "$a=$b; $c.$d, ${e}/${f}, $(g)$(h)",
        "US$ 5 or CA$ 7, $5 or so in AU$, $5+$x, $ and $",
        "width*height*depth, width**height**depth, *p = a*b",
        'COUNT(*), MAX(*), src/*/a/*/b, **/*.py, "*" or "*", __init__.py',
    ],
)
def test_arithmetic_prices_and_shell_variables_stay_as_they_were_written(text):
    assert html_of(text) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("$(a+b)*(c+d)*(e+f)$", "<p>⟨(a+b)*(c+d)*(e+f)⟩</p>"),
        (r"$\hat{y}_{i} - \bar{y}_{j}$", r"<p>⟨\hat{y}_{i} - \bar{y}_{j}⟩</p>"),
        (r"\(a_1\), $ x^2 $, the $n$th and $$b$$", "<p>⟨a_1⟩, ⟨x^2⟩, the ⟨n⟩th and ⟦b⟧</p>"),
        ("So:\n$$\na\n=\nb\n$$\nc", "<p>So:</p><p>⟦a\n=\nb⟧</p><p>c</p>"),
        ("\\[\na *b*\n- c\n\\] and d", "<p>⟦a *b*\n- c⟧ and d</p>"),
        ("1. $$\n   a\n   $$", '<ol><li value="1">⟦a⟧</li></ol>'),
        (r"`$a$` \$b\$ \[see 1\]", "<p><code>$a$</code> $b$ [see 1]</p>"),
        ("H$_2$O, $[0, 1)$, $x^+$, $2x$-axis", "<p>H⟨_2⟩O, ⟨[0, 1)⟩, ⟨x^+⟩, ⟨2x⟩-axis</p>"),
        (r"2$\times$, 10$^{-3}$, $\sim$5", r"<p>2⟨\times⟩, 10⟨^{-3}⟩, ⟨\sim⟩5</p>"),
        ("$a^b^c$", "<p><code>$a^b^c$</code></p>"),
    ],
)
def test_formulas_are_found_and_one_with_a_mistake_is_shown_as_written(text, html):
    assert outline(text) == html


def test_a_formula_keeps_every_symbol():
    assert re.sub("<.*?>", "", html_of(r"$(a+b)*c < 5% \cdot \pi$")) == "(a+b)*c&lt;5%·π"
    assert html_of(r"$$\begin{aligned} a &= b \\ c &= d \end{aligned}$$").count("<mtd") == 4
    assert html_of(r"$$a = 1 \\ b = 2$$").count("<mtr") == 2
    matrix = r"\begin{pmatrix}1\\2\end{pmatrix}"
    assert html_of(rf"$$A={matrix} \\ B={matrix}$$").count("<mtr") == 6
    assert ">20% of<" in html_of(r"$\text{20\% of}$")


MARKUP = [
    *re.split(
        " ", r'$ $ $ $$ * ** _ __ ` ``` ~~ | | \( \) \[ \] [ ] ( ) { } ^ & # = - > < ! : " \\'
    ),
    *(" ", " ", "\n", "\n\n", "\n- ", "\n7. ", "\n    ", "\n|-|-|\n", "]: https://x.test/", "&#"),
    *("](https://x.test ", r"\frac", r"\text{", r"\mathbb{", r"\sqrt", r"\label{"),
]
WORDS = ["Q", "Z", "QZ", "3", "48", "é", "字", "QZ;"]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(MARKUP + WORDS), max_size=14))
def test_no_letter_or_digit_is_missing_from_the_page(parts):
    """None of these is in a command's name. A link's address and title count as shown."""
    shown, parser = [], HTMLParser()
    parser.handle_data = shown.append
    parser.handle_starttag = lambda tag, attributes: shown.extend(
        unquote(value) for name, value in attributes if name in ("href", "title", "value")
    )
    parser.feed(html_of(text := "".join(f"{p} " if p[0] == "\\" else p for p in parts)))
    page = unicodedata.normalize("NFKC", "".join(shown))
    assert not Counter(re.findall("[QZ3487é字]", text)) - Counter(page), text


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| $P(A|B)$ | $|x|$ |", ["⟨P(A|B)⟩", "⟨|x|⟩"]),
        ("| `a | b` | c |", ["<code>a | b</code>", "c"]),
        ("| 1 | 2 | 3 |", ["1", "2 | 3"]),
        ("| $5 | $6 | $7 |", ["$5", "$6 | $7"]),
        ("| $5 | $P(A|B)$ |", ["$5", "⟨P(A|B)⟩"]),
        (r"|\(a|b\)|$5|", ["⟨a|b⟩", "$5"]),
        ("|5$|6$|", ["5$", "6$"]),
    ],
)
def test_a_row_with_too_many_bars_loses_nothing(row, cells):
    assert re.findall("<td>(.*?)</td>", outline(f"| a | b |\n|-|-|\n{row}")) == cells


@pytest.mark.parametrize(
    "text",
    [
        "<script>a</script> <img src=x onerror=a>\n\n<div onclick=a>",
        "[a](javascript:b) ![a](data:image/png;base64,AA) <javascript:a>",
        '[a](https://x.test "\\" onclick=\\"b")',
        "```<script>\n</code><script>a</script>\n```",
        r"$\text{<script>a</script>}$ $\text{&#x3c;script&#x3e;}$",
        r'$\href{javascript:a}{b}$ $\style{color:red}{a}$ $\hspace{" onclick="a}$',
    ],
)
def test_no_text_becomes_a_script_an_image_or_a_handler(text):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html_of(text))
    assert tags
    for tag, attributes in tags:
        assert tag not in ("script", "img", "div")
        assert not {"onclick", "onerror", "style", "src"} & {*attributes}
        assert attributes.get("href", "https://").startswith("https://")


def workers():
    running = (each for each in psutil.Process().children() if each.status() != "zombie")
    return [each for each in running if each.cmdline()[-1] == "tercet_server.ui.markdown"]


async def test_the_route_needs_the_key_and_its_process_ends_with_the_server(tiny):
    async with serving(tiny, api_key="key") as server:
        assert (await post(server.port, {"text": "a"}, ROUTE))[0] == 401
        assert workers() == []
        blocks = [{"line": 0, "html": "<h3>é</h3>"}, {"line": 2, "html": "<p>b</p>"}]
        rendered = await post(server.port, {"text": "# é\n\nb"}, ROUTE, bearer("key"))
        assert rendered == (200, {"blocks": blocks})
        assert len(workers()) == 1
    assert workers() == []


async def test_an_attachment_is_decoded_whichever_program_saved_it(server):
    for text, encoding, language in [
        ("id,n\r\n1,José\r\n", "cp1252", "en-US"),
        ("Cost\r\n£5\r\n£6\r\n", "cp1252", "en-GB"),
        ("имя, город: Иван из Москвы", "cp1251", "ru,en;q=0.5"),
        ("imię;miasto\r\nŁukasz;Łódź\r\n", "cp1250", "pl"),
        ("名前,住所\r\n山田太郎,東京都\r\n", "cp932", "en"),
        ("\x1b[32mINFO\x1b[0m é\n" * 3, "utf-8", "en"),
        ("", "utf-8", "en"),
    ]:
        headers = {"accept-language": language}
        found = await post(server.port, text.encode(encoding), "/ui/text", headers)
        assert found == (200, {"text": text})


async def test_a_text_over_a_limit_is_refused_and_holds_up_no_reply(server):
    status, body = await post(server.port, {"text": "a" * (MAX_MARKDOWN_CHARACTERS + 1)}, ROUTE)
    assert (status, body["error"]["param"]) == (400, "text")

    refusals = []

    async def render(text):
        status, body = await post(server.port, {"text": text}, ROUTE)
        refusals.append((status, body["error"]["code"]))

    await answer(server.port, chat())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(render, "\\[\n" * 60_000)  # takes quadratic time
        await until(workers)
        await answer(server.port, chat())
        assert refusals == []
    await render(f"{'[a] ' * 1000}\n\n[a]: https://x.test/{'b' * 10_000}")  # becomes 10 MB
    assert refusals == [(422, "too_complex")] * 2
    assert (await post(server.port, {"text": "a"}, ROUTE))[0] == 200


async def test_a_text_is_not_blamed_when_its_process_is_killed(server):
    async def render():
        status, body = await post(server.port, {"text": "\\[\n" * 60_000}, ROUTE)
        assert (status, body["error"]["code"]) == (503, "formatter_stopped")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(render)
        await until(workers)
        workers()[0].kill()
