"""The template language against Jinja2, set up as transformers sets it up."""

import contextlib
import json
import random

import jinja2.sandbox
import pytest
import scripted
import vocabulary
from conftest import BUILD
from text_api import ARGUMENT, UNSUPPORTED, TextApi

QUERY = [("user", "Q")]
VARIABLES = {
    "s": "\x1f\u3000 aé,'B\"\U0001f355<\\ \n\x7f\xa0,ß\u2028",
    "n": [3, -1, 2.5, 1e-5, 1e16, 2**64, True],
    "d": {"b": {"items": 1, "x": None}, "A": [], "é": {}},
    "rows": [{"k": "b", "v": 1}, {"k": "A", "v": 2}, {"k": "a"}, {"k": "b", "v": 0}],
}
EXPRESSIONS = r"""
s, [s], n, d, (1,), (), none, 1.50, 2e3, 'a' "b", "\x41\u00e9\101\n", "it's", ["it's"], {1: {2: 3}}
s|length, s[2], s[-3:], s[::-2], s[5:2], s[99], n[1:-1], n[::-1], n[-99:99:3], n.0, n[-8], rows.1.k
1 + 2 * 3, -7 // 2, -7 % 3, 7 % -3, 1 / 4, -n[2], true + 1, 'ab' * 2, 2 * [0], 1 ~ none ~ u, (1, 2) + (3,)
1 < 2 <= 2, 3 > 2 > 2, 1 == 1.0, [1] == (1,), u == u, 'a' < 'B', [1, 2] < [1, 3], d == dict(d), u != none
'é' in s, 'A' in d, 1 in n, 4 not in n, 1 in u, not 1 in n, 0 or '' or 5, 1 and [], ('x' if u) ~ 'y'
d.b.items is callable, d.b['items'], d['keys'] is defined, d.no is defined, d.b.x.y is defined
s.title is defined
u is iterable, u is sequence, d is sequence, s is iterable, none is iterable, true is number, true is integer
n[5] is integer, 0 is false, false is sameas false, 4 is even, 9 is divisibleby 3, 1 is in n, 2 is not eq 2
s|trim, s.strip(), s.lstrip('\x1f'), s.rstrip('ß\u2028'), s|upper, s|lower, 'hELLO'|capitalize, u|trim
s.split(), s.split(','), s.split(none, 1), s.split(',', 1), ''.split(), ''.split(','), ','.join(['a', 'b'])
s.replace(',', ';'), s|replace('', '|'), ''.replace('', 'x'), s|replace(',', 1, 1), s.find('B'), s.find('?')
s.startswith(('x', '\x1f')), s.endswith(''), 'ab'.removeprefix('a'), 'ab'.removesuffix('a'), s|reverse
s|tojson, s|tojson(ensure_ascii=true), n|tojson, d|tojson(indent=2), {1: 2, none: 3}|tojson, (1, 2)|tojson
d|tojson(sort_keys=true, separators=(',', ':')), d|tojson(indent='\t'), d|tojson(indent=0), d|string
('<' + s|safe + '>') ~ '', (s|e) ~ '', s|safe ~ '<', ['<'|e]
range(3) is sequence, range(3)[-1], d.keys() is sequence, d.keys()[0] is defined
u|default('x'), none|default('x'), ''|d('x', true), u|default, u|length, u|list, u|items|list, d.get('no', 1)
'12'|int, ' 1.9 '|int, 'x'|int, 'x'|int(7), 2.7|int, '1e2'|float, none|float, true|int
s|first, n|last, []|first
d|dictsort, d|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value'), d.keys()|list, d.values()|list, d|list
rows|sort(attribute='k'), rows|sort(true, true, 'k'), rows|unique(attribute='k')|list, rows|join('-', 'k')
rows|map(attribute='v', default=9)|list, rows|map(attribute='k')|map('upper')|join, none|map('upper')|list
rows|selectattr('v')|list, rows|rejectattr('k', 'equalto', 'b')|list, n|select('gt', 2)|list, n|reject|list
'y' if []|select else 'n', range(3)|list, range(5, 0, -2)|list, range(4)[::-1]|list, dict(d, z=2, **{'A': 1})
""".strip().split("\n")
TEMPLATES = [
    "a\r\n  {% if 1 %}\r\n b\n  {% endif %}  \n {# c #}\n{{ 1 }}\n\t{%+ if 1 +%}\n{%- endif -%}\u3000x\n\n",
    " {% set x = 1 %} {% set y = 2 %}\n {{- x -}} \n{#- c -#} {{ {'a': {'b': '}}'}} }}{ # % }",
    "{% set x = 0 %}{% for i in 'ab' %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for i in n[:3] %}{{ loop.index, loop.revindex0, loop.last, loop.previtem, loop.nextitem }}"
    "{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy')] %}{{ k, a, b }}{% endfor %}{% for i in [] %}{% else %}none{% endfor %}",
    "{% for i in range(9) if i % 2 %}{{ loop.index0, loop.length }}"
    "{% if i > 4 %}{% break %}{% endif %}{% endfor %}",
    "{% for i in range(9) if i % 2 %}{{ loop['last'], loop.depth, loop.depth0 }}{% endfor %}",
    "{% for i in 'ab' %}{% break %}{% else %}x{% endfor %}"
    "{% for i in 'ab' %}{% if loop.last %}{% continue %}{% endif %}{% else %}y{% endfor %}",
    "{% set z = namespace(go=true) %}{% for i in n if z.go %}{{ i }}{% set z.go = i > 0 %}{% endfor %}",
    "{% for i in 'ab' %}{% for j in 'cd' %}{% if loop.first %}{% continue %}{% endif %}{{ j }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% macro m(a, b=a ~ '!', c=1) %}{{ a, b, c, g, i }}{% set g = 0 %}{% endmacro %}{% set g = 7 %}"
    "{% for i in [1] %}{{ m(i) }}{{ m(c=2, a=3)|length }}{% endfor %}{{ g }}",
    "{% macro f(k) %}{{ f(k - 1) ~ k if k }}{% endmacro %}{{ f(30) }}",
    "{% set t | upper %}a{% set x = 1 %}{% endset %}{{ t, x }}{% filter trim %} b {% endfilter %}",
    "{% set a, b = 1, 2 %}{% if a > b %}x{% elif a == b %}y{% else %}z{% endif %}",
    "{% set a = s ~ 1 %}{% set b = a ~ 2 %}{% set c = a ~ 3 %}{{ a, b, c }}"
    "{% set a = [0, 1, 2] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c, a[:1] + [5], a }}",
]
FAILURES = [
    "u.x",
    "u + 1",
    "'a' + 1",
    "1 / 0",
    "u|tojson",
    "none|length",
    "1 in s",
    "s < 1",
    "n|items|list",
    "u()",
]


def reference(source):
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, ensure_ascii=False, **more: json.dumps(
        x, ensure_ascii=ensure_ascii, **more
    )
    return environment.from_string(source).render(VARIABLES)


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    directory = scripted.write_model(tmp_path_factory.mktemp("model"), ["Hello"]).directory
    with contextlib.closing(TextApi(BUILD / "libidem.so")) as api:

        def run(source):
            (directory / "chat_template.jinja").write_bytes(source.encode())
            api.open(directory)
            return api.render(QUERY, kwargs=VARIABLES)[0]

        yield run


@pytest.mark.parametrize("source", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + TEMPLATES)
def test_equals_jinja2(render, source):
    assert render(source) == reference(source)


def test_white_space_control_equals_jinja2(render):
    rng = random.Random(0)
    tags = [("{{", " 1 ", "}}", "-"), ("{%", " set x = 1 ", "%}", "-+"), ("{#", " c ", "#}", "-+")]
    for _ in range(150):
        source = ""
        for opening, body, closing, signs in rng.choices(tags, k=6):
            source += "".join(
                rng.choices([" ", "\n", "\n", "\t", "\r\n", "\r", "\u2003", "a"], k=rng.randrange(4))
            )
            source += opening + rng.choice(["", "", *signs]) + body + rng.choice(["", "", *signs]) + closing
        source += vocabulary.random_text(rng, 1).strip("\0{") + "\n" * rng.randrange(3)
        assert render(source) == reference(source), source


@pytest.mark.parametrize("expression", FAILURES)
def test_what_fails_in_jinja2_fails(render, expression):
    source = f"\n{{{{ {expression} }}}}"
    with pytest.raises((jinja2.TemplateError, TypeError, ZeroDivisionError)):
        reference(source)
    with pytest.raises(ValueError, match="line 2: ") as caught:
        render(source)
    assert caught.value.args[0] == ARGUMENT


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("\n\n{% if false %}{{ s|wordwrap }}{% endif %}", "line 3: the filter 'wordwrap'"),
        ("{{ s is lower }}", "the test 'lower'"),
        ("{{ n.append(1) }}", "the method 'append'"),
        ("{{ strftime_now('%Y') }}", "'strftime_now'"),
        ("{% include 'other' %}", "the tag 'include'"),
        ("{% raw %}", "the tag 'raw'"),
        ("{% break %}", "the tag 'break'"),
        ("{% for i in n recursive %}{% endfor %}", "'recursive'"),
        ("{{ 2 ** 3 }}", "'**'"),
        ("{{ s % 1 }}", "formatting with '%'"),
        ("{{ 'a'|trim(**{'side': 1}) }}", "'trim' is not supported with these arguments"),
        ("{% set g = n|select %}{{ g|list, g|list }}", "reading a generator twice"),
        # These are seen when the template opens, though no conversation reaches them.
        ("{{ '%s' % 1 if false }}", "formatting with '%'"),
        ("{{ s|trim(side=1) if false }}", "'trim' is not supported with these arguments"),
        ("{{ s.startswith('a', 1) if false }}", "'startswith' is not supported with these arguments"),
        ("{{ n|map('title') if false }}", "the filter 'title'"),
        ("{{ rows|rejectattr('k', 'lower') if false }}", "the test 'lower'"),
        ("{% if 1 %}", "it ends where 'endif' should follow"),
        ("{% endfor %}", "'endfor' has no block"),
        ("{{ 'a }}", "a string is not closed"),
    ],
)
def test_what_it_lacks_is_refused_by_name(render, source, named):
    with pytest.raises(ValueError) as caught:
        render(source)
    assert caught.value.args[0] == UNSUPPORTED and named in caught.value.args[1]
