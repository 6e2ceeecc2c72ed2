// Puts the panes together, sends what is chosen in them, and shows the view that comes back.

const subjectOf = ({ kind, index, row }) => JSON.stringify([kind, index, row ?? null]);
const keyOf = (choice) => JSON.stringify([subjectOf(choice), choice.layer ?? null, choice.head ?? null]);
const same = (a, b) => keyOf(a) === keyOf(b);

const MOST_KEPT = 200;  // views
const PATIENCE = 600;  // milliseconds, so that a quick answer comes with no flash of text
// A page cannot tell a kernel that is gone from one that is busy.
const NO_ANSWER = "Waiting for the kernel. If it was restarted, or there is none, run the cell again to see this map.";
const PARTS = "own: the position itself, or its block. sink: the first token, where heads put the attention that they do not need.";

function nothingFound({ items, isCutShort }) {
  if (items.length) return "";
  return `Nothing was found: the answer has no box or point.${isCutShort ? " It was cut short at max_new_tokens." : ""}`;
}

function shareBar(shares, colours) {
  return [
    make("div", "bar", {}, ...shares.map(([part, share]) =>
      make("span", "", { style: { width: percent(share / 1000), background: colours[part] } }))),
    ...shares.map(([part, share]) =>
      make("span", "key", { style: { "--kind": colours[part] } }, `${part.replace("picture", "image")} ${inWords(share)}`)),
  ];
}

function distribution(name, bars) {
  const [best, peak] = bars.reduce((a, b) => (b[1] > a[1] ? b : a));
  const lines = bars.map(([bin, p]) => make("i", "", { style: { left: percent(bin / 1000), height: percent(p / peak) } }));
  return [make("span", "", {}, name), make("div", "axis", {}, ...lines), make("span", "", {}, `<${best}> ${inWords(1000 * peak)}`)];
}

function render({ model, el }) {
  const content = model.get("content");
  const { items, tokens, colours } = content;
  const towerOf = ({ kind }) => (kind === "patch" ? content.vision : content.language);
  const kept = new Map();  // the views that have come, which outlast the kernel
  let wanted = model.get("choice");
  let waiting;

  // One request at a time: while the kernel works, a held arrow key only changes what is sent next.
  function send() {
    const idle = same(model.get("choice"), model.get("view").choice);
    if (idle && !same(wanted, model.get("choice"))) {
      model.set("choice", wanted);
      model.save_changes();
    }
  }

  function choose(change) {
    const otherTower = change.kind && towerOf(change) !== towerOf(wanted);
    wanted = { ...wanted, ...(otherTower ? { layer: null, head: null } : {}), ...change };
    show();
    send();
  }

  const panes = [stagePane(content, choose), overviewPane(choose), tokensPane(content, choose)];
  const [stage, overview, text] = panes.map((pane) => pane.node);
  const [title, where, rows, shares, bins, hint] =
    ["title", "where", "rows", "shares", "bins", "note"].map((name) => make("div", name));
  const root = make("div", "la-jax-explorer", { style: { "--mark": colours.mark } },
    make("div", "nothing", {}, nothingFound(content)),
    make("div", "heading", {}, title, where, rows),
    make("div", "panes", {}, stage, make("div", "controls", {}, overview, shares, make("div", "parts note", {}, PARTS), bins)),
    text,
    hint);

  function showChoice() {
    const { kind, index, row = null, layer = null, head = null } = wanted;
    const item = kind === "item" ? items.at(index) : null;
    const lit = item?.tokens ?? (kind === "token" ? [index] : []);
    const isRollout = kind === "patch" && layer === null && head === null;
    root.dataset.kind = kind;
    title.textContent = kind === "patch" ? `vision tower, from patch (${index.join(", ")})` : item?.label ?? tokens.at(index);
    where.textContent = isRollout ? "rollout, without the patch itself" : headName(layer, head);
    hint.textContent = kind === "patch"
      ? "Click another patch, or a token to go back to the answer."
      : `Click ${items.length ? "a box, " : ""}a token of the answer or a head; arrow keys move among the heads.`
        + (content.isSaved ? "" : " Click elsewhere in the image for the vision tower's view.");
    showOptions(rows, item ? [null, ...item.rows] : [], row, (row) => choose({ row }), (row) => row ?? "all");
    for (const pane of panes) pane.showChoice({ kind, index, layer, head }, { lit, tower: towerOf(wanted) });
  }

  function showView(view) {
    for (const pane of panes) pane.showView(view, towerOf(wanted));
    shares.replaceChildren(...(view.detail ? shareBar(view.detail.shares, colours) : []));
    bins.replaceChildren(...(view.summary?.rows ?? []).flatMap(({ name, bars }) => distribution(wanted.row ?? name, bars)));
  }

  // The title and the map change together, because the view that was asked for may never come.
  function show() {
    const latest = model.get("view");
    const view = kept.get(keyOf(wanted)) ?? (same(wanted, latest.choice) ? latest : null);
    // All the heads of a subject share its summary.
    const { summary } = [latest, ...kept.values()].find(({ choice }) => subjectOf(choice) === subjectOf(wanted)) ?? {};
    root.ariaBusy = !view;
    showChoice();
    showView(view ?? { summary });
    clearTimeout(waiting);
    if (!view && !content.isSaved) waiting = setTimeout(() => showView({ summary, problem: NO_ANSWER }), PATIENCE);
  }

  function receive() {
    const view = model.get("view");
    if (view.detail) kept.set(keyOf(view.choice), view);
    if (kept.size > MOST_KEPT) kept.delete(kept.keys().next().value);
    show();
    send();
  }

  function follow() {  // the choice may also be set in Python, or in another view of this widget
    wanted = model.get("choice");
    show();
  }

  model.on("change:choice", follow);
  model.on("change:view", receive);
  receive();
  el.append(root);
  return () => {
    model.off("change:choice", follow);
    model.off("change:view", receive);
    clearTimeout(waiting);
  };
}
