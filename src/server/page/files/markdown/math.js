// The common part of TeX, as MathML. A formula that needs more is shown as its source.

import { html, mathml } from "../dom.js";

const MAX_DEPTH = 40;

// From pairs of a command, less its backslash, and a value.
function table(text) {
  const pairs = text.trim().split(/\s+/);
  return new Map(pairs.map((pair) => `\\${pair}`.split(":")));
}

const LETTERS = table(`
  alpha:α beta:β gamma:γ delta:δ epsilon:ϵ varepsilon:ε zeta:ζ eta:η theta:θ iota:ι kappa:κ lambda:λ mu:μ
  nu:ν xi:ξ pi:π rho:ρ sigma:σ tau:τ upsilon:υ phi:ϕ varphi:φ chi:χ psi:ψ omega:ω Gamma:Γ Delta:Δ Theta:Θ
  Lambda:Λ Xi:Ξ Pi:Π Sigma:Σ Phi:Φ Psi:Ψ Omega:Ω infty:∞ partial:∂ nabla:∇ hbar:ℏ ell:ℓ emptyset:∅ angle:∠
  triangle:△ top:⊤ dots:… ldots:… cdots:⋯ vdots:⋮ ddots:⋱ %:% $:$ #:# &:& _:_`);
const OPERATORS = table(`
  times:× cdot:⋅ div:÷ pm:± mp:∓ circ:∘ otimes:⊗ oplus:⊕ le:≤ leq:≤ ge:≥ geq:≥ ne:≠ neq:≠ ll:≪ gg:≫ approx:≈
  equiv:≡ sim:∼ cong:≅ propto:∝ perp:⊥ parallel:∥ mid:∣ in:∈ notin:∉ subset:⊂ subseteq:⊆ cup:∪ cap:∩
  setminus:∖ forall:∀ exists:∃ neg:¬ land:∧ lor:∨ to:→ rightarrow:→ leftarrow:← mapsto:↦ Rightarrow:⇒
  Leftrightarrow:⇔ implies:⟹ iff:⟺ sum:∑ prod:∏ int:∫ iint:∬ oint:∮ langle:⟨ rangle:⟩ lfloor:⌊ rfloor:⌋
  lceil:⌈ rceil:⌉ {:{ }:} |:‖ bmod:mod`);
const ACCENTS = table("hat:^ bar:¯ overline:‾ vec:→ dot:˙ tilde:~");
const SPACES = table(",:0.17em ;:0.28em !:0em quad:1em qquad:2em").set("\\ ", "0.3em").set("~", "0.3em");
const SIGNS = new Map(Object.entries({ "-": "−", "*": "∗", "'": "′" }));
const SETS = new Map(Object.entries({ C: "ℂ", E: "𝔼", N: "ℕ", P: "ℙ", Q: "ℚ", R: "ℝ", Z: "ℤ" }));
const FUNCTION = /^\\(?:(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|lim|max|min|sup|inf|arg|det|gcd)$/;
const FENCES = new Map(
  Object.entries({
    matrix: "..",
    aligned: "..",
    align: "..",
    pmatrix: "()",
    bmatrix: "[]",
    vmatrix: "||",
    cases: "{.",
  }),
);

class Unsupported extends Error {}

function need(value) {
  if (value === undefined) throw new Unsupported();
  return value;
}

const fence = (sign) =>
  sign !== "." && mathml("mo", {}, OPERATORS.get(sign) ?? need(sign.match(/^[()[\]{|]$/)?.[0]));
const named = (name) => mathml("mo", { lspace: "0.1em", rspace: "0.17em", movablelimits: "true" }, name);

class Parser {
  constructor(source) {
    this.tokens = source.match(/\\[a-zA-Z]+|\\.|./gsu)?.reverse() ?? [];
    this.depth = 0;
  }

  peek() {
    while (/^\s$/.test(this.tokens.at(-1))) this.tokens.pop();
    return this.tokens.at(-1);
  }

  next() {
    need(this.peek());
    return this.tokens.pop();
  }

  take(token) {
    return this.peek() === token && this.next();
  }

  // What stands between braces, as it is written.
  words() {
    if (!this.take("{")) return this.next();
    let text = "";
    for (let token; (token = need(this.tokens.pop())) !== "}"; ) {
      text += token.startsWith("\\") ? need(LETTERS.get(token)) : token.replace(" ", "\u00a0");
    }
    return text;
  }

  // Up to one of these tokens, which is not taken.
  row(...closers) {
    const items = [];
    while (!closers.includes(this.peek())) items.push(this.scripted());
    return mathml("mrow", {}, items);
  }

  group(closer) {
    const row = this.row(closer);
    this.next();
    return row;
  }

  scripted() {
    const hasLimits = /^\\(?:sum|prod|lim|max|min)$/.test(this.peek());
    const base = this.atom();
    let above = this.take("^") && this.atom();
    const below = this.take("_") && this.atom();
    above ||= this.take("^") && this.atom();
    if (!below && !above) return base;
    const tags = hasLimits ? ["munder", "mover", "munderover"] : ["msub", "msup", "msubsup"];
    return mathml(tags[below && above ? 2 : above ? 1 : 0], {}, base, below, above);
  }

  environment() {
    const name = this.words().replace(/\*$/, "");
    const [left, right] = need(FENCES.get(name));
    const rows = [];
    do {
      const cells = [];
      do cells.push(mathml("mtd", {}, this.row("&", "\\\\", "\\end")));
      while (this.take("&"));
      rows.push(mathml("mtr", {}, cells));
    } while (this.next() !== "\\end");
    this.words();
    const attributes = name.startsWith("align") ? { class: "aligned", displaystyle: "true" } : {};
    return mathml("mrow", {}, fence(left), mathml("mtable", attributes, rows), fence(right));
  }

  atom() {
    if (++this.depth > MAX_DEPTH) throw new Unsupported();
    const token = this.next();
    const node = this.construct(token) ?? this.symbol(token);
    this.depth--;
    return node;
  }

  construct(token) {
    switch (token) {
      case "{":
        return this.group("}");
      case "\\frac":
      case "\\dfrac":
      case "\\tfrac":
        return mathml("mfrac", {}, this.atom(), this.atom());
      case "\\binom":
        return mathml(
          "mrow",
          {},
          fence("("),
          mathml("mfrac", { linethickness: 0 }, this.atom(), this.atom()),
          fence(")"),
        );
      case "\\sqrt": {
        const degree = this.take("[") && this.group("]");
        return mathml(degree ? "mroot" : "msqrt", {}, this.atom(), degree);
      }
      case "\\left":
        return mathml("mrow", {}, fence(this.next()), this.group("\\right"), fence(this.next()));
      case "\\text":
      case "\\mathrm":
        return mathml("mtext", {}, this.words());
      case "\\textbf":
      case "\\mathbf":
        return mathml("mtext", { class: "bold" }, this.words());
      case "\\operatorname":
        return named(this.words());
      case "\\mathbb":
        return mathml("mi", {}, need(SETS.get(this.words())));
      case "\\boxed":
        return mathml("mrow", { class: "boxed" }, this.atom());
      case "\\begin":
        return this.environment();
      default:
        return ACCENTS.has(token)
          ? mathml("mover", { accent: "true" }, this.atom(), mathml("mo", {}, ACCENTS.get(token)))
          : null;
    }
  }

  symbol(token) {
    if (SPACES.has(token)) return mathml("mspace", { width: SPACES.get(token) });
    if (FUNCTION.test(token)) return named(token.slice(1));
    if (/^[Α-Ω]$/.test(LETTERS.get(token)))
      return mathml("mi", { mathvariant: "normal" }, LETTERS.get(token));
    if (LETTERS.has(token) || /^\p{L}$/u.test(token)) return mathml("mi", {}, LETTERS.get(token) ?? token);
    if (/^[\d.]$/.test(token)) return mathml("mn", {}, token);
    const sign = /^[\\}&^_]/.test(token) ? need(OPERATORS.get(token)) : (SIGNS.get(token) ?? token);
    return mathml("mo", { stretchy: "false" }, sign);
  }
}

export function renderMath(source, isDisplay) {
  const wrap = (node) => (isDisplay ? html("span", { class: "formula" }, node) : node);
  try {
    return wrap(
      mathml("math", { display: isDisplay ? "block" : "inline" }, new Parser(source).row(undefined)),
    );
  } catch (error) {
    if (!(error instanceof Unsupported)) throw error;
    return wrap(html("code", {}, source.trim()));
  }
}
