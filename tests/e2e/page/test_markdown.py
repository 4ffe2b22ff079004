"""The page's Markdown, in Chromium: examples, and seeded noise."""

import random
import re

import pytest
from browsing import launch, visit
from serving import TINY, serve

# Shows each text whole, and also in growing pieces as a stream would.
RENDER = """async (texts) => {
    const { markdownView } = await import("./page/markdown/render.js");
    return texts.map((text) => {
        const [whole, streamed] = [document.createElement("div"), document.createElement("div")];
        markdownView(whole)(text);
        const show = markdownView(streamed);
        for (const share of [0.3, 0.6, 1]) show(text.slice(0, share * text.length));
        const elements = [...whole.querySelectorAll("*")];
        return {
            html: whole.innerHTML,
            text: whole.textContent,
            isSameStreamed: whole.isEqualNode(streamed),
            tags: [...new Set(elements.map((element) => element.localName))],
            attributes: [...new Set(elements.flatMap((element) => element.getAttributeNames()))],
            links: [...whole.querySelectorAll("a")].map((link) => link.href),
        };
    });
}"""
TAGS = """p h2 h3 h4 h5 h6 hr blockquote ul ol li div table thead tbody tr th td em strong del code a span pre
figure figcaption button svg use math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder
mover munderover mtable mtr mtd"""
ATTRIBUTES = """class dir value href title target rel type aria-label aria-hidden display displaystyle
stretchy accent width lspace rspace movablelimits linethickness mathvariant"""

EXAMPLES = {
    "a\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "# A #\r\nB\r\n===\r\n***": "<h2>A</h2><h2>B</h2><hr>",
    "#hash": "<p>#hash</p>",
    "*a* **b** ***c*** ~~d~~ _e_": (
        "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del> <em>e</em></p>"
    ),
    "*a**b**c* **d *e***": "<p><em>a<strong>b</strong>c</em> <strong>d <em>e</em></strong></p>",
    "**注意：**这里": "<p><strong>注意：</strong>这里</p>",
    "snake_case_name, 2 * 3 * 4, 2*3*4, **open": "<p>snake_case_name, 2 * 3 * 4, 2*3*4, **open</p>",
    r"\*a\* `*b*` `` ` `` C:\dir \[1\]": r"<p>*a* <code>*b*</code> <code>`</code> C:\dir [1]</p>",
    "- a\n  - b\n- [x] c\nd": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>☑ c\nd</p></li></ul>",
    "3. a\n\n  b\n4) c\n\nd": (
        '<ol><li value="3"><p>a</p><p>b</p></li><li value="4"><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "````\n```\n<b>\n````\na": "<pre><code>```\n&lt;b&gt;</code></pre><p>a</p>",
    "1. a\n   ```\n   b\n\n     c": '<ol><li value="1"><p>a</p><pre><code>b\n\n  c</code></pre></li></ol>',
    "```py\nif 'a#' # 1": "<pre><code><keyword>if</> <string>'a#'</> <comment># 1</></code></pre>",
    "a|b\n-|-:\n`c\\|d`|e<br>f|g": "<table><thead><tr><th>a</th><th right>b</th></tr></thead>"
    "<tbody><tr><td><code>c|d</code></td><td right>e\nf</td><td>g</td></tr></tbody></table>",
    "a | b\nc | d": "<p>a | b\nc | d</p>",
    "[*a*](https://a.example/(b))": '<p><a href="https://a.example/(b)"><em>a</em></a></p>',
    "(see http://a.example/b_c_d).": '<p>(see <a href="http://a.example/b_c_d">http://a.example/b_c_d</a>).</p>',
    "[a](/reload) [b](//a.example) [c](data:,x) [d](JavaScript:x)": None,
    "$5 and $10, $HOME/$USER, 5 $ or 6 $": None,
    "$a_1^b$": "<p><math><msubsup><mi>a</mi><mn>1</mn><mi>b</mi></msubsup></math></p>",
    r"\( \frac{\pi}2 \)": "<p><math><mfrac><mi>π</mi><mn>2</mn></mfrac></math></p>",
    "$$\n- x\n$$": '<formula><math><mo stretchy="false">−</mo><mi>x</mi></math></>',
    r"$\unknown{a_b}$ $\frac{a$": r"<p><code>\unknown{a_b}</code> <code>\frac{a</code></p>",
}
PIECES = [
    *"*_`~$#>|[](){}\\^&!<\"' \t\n\n\r\0\u2028",
    *["**", "```", "~~~", "$$", "\n- ", "\n1. ", "\n  ", "\n> ", "\n# ", "\n---\n", "|\n|-|\n|", "\n```c\n"],
    *[
        "](",
        "](javascript:a)",
        "](https://a.example)",
        "![",
        "http://",
        "<script>",
        "<a onclick=a>",
        "__proto__",
    ],
    *["\\(", "\\)", "\\[", "\\]", "\\frac", "\\sqrt[", "\\left(", "\\right)", "\\text{", "\\\\", "\\sum"],
    *["\\begin{cases}", "\\end{cases}", "\\begin{constructor}", "$x", "x$"],
    *["Ж"] * 12,
]


@pytest.fixture(scope="module")
def render():
    with launch() as browser, serve(*TINY) as server, visit(browser, server.url) as tab:
        yield lambda texts: tab.page.evaluate(RENDER, texts)


def shorten(html):
    """Without what is the same everywhere, and with a span named by its class."""
    html = re.sub(r"<figcaption>.*?</figcaption>|</?(figure|div|mrow)\b[^>]*>", "", html)
    html = re.sub(r' (dir|title|target|rel|display)="[^"]*"| class="left"', "", html)
    return (
        re.sub(r'<span class="(\w+)"', r"<\1", html)
        .replace("</span>", "</>")
        .replace('class="right"', "right")
    )


def test_examples(render):
    found = [shorten(result["html"]) for result in render(list(EXAMPLES))]
    assert dict(zip(EXAMPLES, found, strict=True)) == {
        text: html or f"<p>{text}</p>" for text, html in EXAMPLES.items()
    }


def check(text, result):
    assert set(result["tags"]) <= set(TAGS.split()), text
    assert set(result["attributes"]) <= set(ATTRIBUTES.split()), text
    assert all(link.startswith(("http://", "https://")) for link in result["links"]), text
    assert result["isSameStreamed"], text
    # A link's address is the only place where letters leave the text.
    assert result["links"] or result["text"].count("Ж") == text.count("Ж"), text


def test_noise_makes_only_known_elements_and_loses_no_letter(render):
    rng = random.Random(1)
    texts = ["".join(rng.choices(PIECES, k=rng.randint(1, 60))) for _ in range(2000)]
    results = render(texts)
    for text, result in zip(texts, results, strict=True):
        check(text, result)
    assert {"table", "math", "a", "pre", "li", "strong"} <= {
        tag for result in results for tag in result["tags"]
    }


def test_a_model_that_repeats_itself_overflows_nothing(render):
    units = [*"[`$| ~", "- ", "*Ж ", "Ж* ", "[Ж](", "``Ж`", "\\(", "\\[ ", "\\[_", "- Ж\n", "http://"]
    texts = [f"{unit * 2000}Ж" for unit in units]
    texts += ["*Ж " * 2000 + "Ж* " * 2000, "> " * 10_000, "$$\n" + "{" * 10_000 + "Ж\n$$"]
    for text, result in zip(texts, render(texts), strict=True):
        check(text, result)
