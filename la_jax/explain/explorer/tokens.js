// The prompt and the answer, each token shaded by the attention that it gets.

const UNDERLINES = {
  block: "several tokens written at once",
  token: "one token",
  verified: "drafted tokens that were checked and kept",
};

// Only the kinds of step that this answer has.
function underlineKey(steps, colours) {
  const sample = (className, kind, text) => make("span", className, { style: { "--kind": colours[kind] } }, text);
  const samples = Object.entries(UNDERLINES)
    .filter(([kind]) => steps.some((step) => step.kind === kind))
    .map(([kind, text]) => sample("underline", kind, text));
  if (steps.some(({ fallback }) => fallback)) {
    samples.push(sample("underline fell", "block", "a block that left its box to single tokens"));
  }
  return make("div", "underlines", {}, make("span", "note", {}, "An underline is one step of the model:"), ...samples);
}

function tokensPane({ prompt, tokens, steps, colours, language }, choose) {
  const word = (text) => make("span", "word", {}, text.replaceAll("\n", "↵"));
  const standIn = (text) => make("span", "word group", {}, text);
  const [before, after] = prompt.map((part) => part.map(word));
  const asked = [...before, standIn(`${language.grid[0] * language.grid[1]} image tokens`), ...after];
  const masks = standIn("the block's masks");
  const answered = tokens.map((text, index) => button("token", text, () => choose({ kind: "token", index, row: null })));
  const groups = steps.map(({ kind, tokens: held, fallback }, number) =>
    make(
      "span",
      fallback ? "step fell" : "step",
      { title: `step ${number}: ${kind}${fallback && `; falls back: ${fallback}`}`, style: { "--kind": colours[kind] } },
      ...held.map((index) => answered[index]),
    ),
  );
  masks.hidden = steps.every(({ kind }) => kind === "token");
  const chips = [masks, ...asked, ...answered];  // in the order of a detail's `text`

  return {
    node: make("div", "text", {},
      make("span", "note", {}, "prompt"), make("div", "prompt", {}, ...asked),
      make("span", "note", {}, "answer"), make("div", "answer", {}, ...groups, masks),
      underlineKey(steps, colours)),

    showChoice(_, { lit }) {
      answered.forEach((chip, at) => (chip.ariaPressed = lit.includes(at)));
    },

    showView({ detail }) {
      chips.forEach((chip, at) => {
        const share = detail?.text[at];
        chip.style.background = shade(share ?? 0);
        if (share === undefined) chip.removeAttribute("title");
        else chip.title = `${inWords(share)} of the attention`;
      });
    },
  };
}
