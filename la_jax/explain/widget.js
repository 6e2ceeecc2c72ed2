// The explorer's front end. The model's words only ever become text nodes and attribute values.

function make(tag, className, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), { className }, rest);
  for (const [name, value] of Object.entries(style ?? {})) node.style.setProperty(name, value);
  node.append(...children);
  return node;
}

const percent = (share) => `${100 * share}%`;
const rounded = (share) => `${Math.round(100 * share)}%`;
const same = (a, b) => Object.keys(a).every((key) => String(a[key]) === String(b[key]));
const area = ([x1, y1, x2 = x1, y2 = y1]) => (x2 - x1) * (y2 - y1);

function placed([x1, y1, x2, y2]) {
  const size = x2 === undefined ? {} : { width: percent(x2 - x1), height: percent(y2 - y1) };
  return { left: percent(x1), top: percent(y1), ...size };
}

function render({ model, el }) {
  const { picture, size, patches, items, tokens, steps, colours, ...towers } = model.get("content");
  let wanted = model.get("choice");

  // One request at a time: while the kernel works, a moving slider only changes what is sent next.
  function send() {
    const idle = same(model.get("choice"), model.get("view").choice);
    if (idle && !same(wanted, model.get("choice"))) {
      model.set("choice", wanted);
      model.save_changes();
    }
  }

  function choose(change) {
    const otherTower = change.kind && (change.kind === "patch") !== (wanted.kind === "patch");
    wanted = { ...wanted, ...(otherTower ? { layer: null, head: null } : {}), ...change };
    send();
    showChoice();
  }

  function button(className, text, change, properties = {}) {
    const onclick = (event) => {
      event.stopPropagation();
      choose(change);
    };
    return make("button", className, { type: "button", onclick, ...properties }, text);
  }

  function choosePatch(event) {
    const frame = stage.getBoundingClientRect();
    const at = [(event.clientY - frame.top) / frame.height, (event.clientX - frame.left) / frame.width];
    const index = patches.map((count, axis) => Math.min(Math.max(Math.floor(at[axis] * count), 0), count - 1));
    choose({ kind: "patch", index, row: null });
  }

  const marks = items.map(({ label, place }, index) =>
    button(place.length === 4 ? "box" : "point", "", { kind: "item", index, row: null }, {
      title: label,
      ariaLabel: label,
      // Small boxes lie above the large ones that contain them.
      style: { ...placed(place), "z-index": Math.round(1000 * (1 - area(place))) },
    }),
  );
  const chips = tokens.map((text, index) => button("token", text, { kind: "token", index, row: null }));
  const groups = steps.map(({ kind, tokens: held, fallback }, number) =>
    make(
      "span",
      fallback ? "step fell" : "step",
      { title: `step ${number}: ${kind}${fallback && `; falls back: ${fallback}`}`, style: { "--kind": colours[kind] } },
      ...held.map((index) => chips[index]),
    ),
  );

  const heat = make("img", "heat", { alt: "" });
  const cursor = make("div", "patch");
  const shape = { "aspect-ratio": `${size[0]} / ${size[1]}`, width: `${Math.min(520, (520 * size[0]) / size[1])}px` };
  const stage = make("div", "stage", { onclick: choosePatch, style: shape },
    make("img", "picture", { src: picture, alt: "" }), heat, cursor, ...marks);

  const oninput = () => choose({ layer: slider.value < 0 ? null : Number(slider.value) });
  const slider = make("input", "layer", { type: "range", min: -1, oninput, ariaLabel: "layer" });
  const [title, layerName, rows, heads, shares, bins, hint] =
    ["title", "layer-name", "rows", "heads", "shares", "bins", "hint"].map((name) => make("div", name));
  const root = make("div", "la-jax-explorer", { style: { "--mark": colours.mark, "--heat": colours.picture } },
    make("div", "panes", {}, stage,
      make("div", "controls", {}, title, rows, make("div", "layers", {}, layerName, slider), heads, shares, bins)),
    make("div", "answer", {}, ...groups),
    hint);
  // Or JupyterLab takes the slider's arrow keys for its own shortcuts.
  slider.dataset.lmSuppressShortcuts = true;
  slider.onkeydown = (event) => event.stopPropagation();

  function options(parent, key, values) {
    if (parent.dataset.values !== String(values)) {  // rebuilding would drop the keyboard's focus
      parent.dataset.values = String(values);
      const all = values.length ? [null, ...values] : [];
      parent.replaceChildren(...all.map((value) => button("", value ?? `all ${key}s`, { [key]: value })));
    }
    const chosen = values.indexOf(wanted[key]) + 1;
    [...parent.children].forEach((child, index) => (child.ariaPressed = index === chosen));
  }

  function showChoice() {
    const { kind, index, layer } = wanted;
    const tower = kind === "patch" ? towers.vision : towers.language;
    const lit = { item: () => items[index].tokens, token: () => [index], patch: () => [] }[kind]();
    root.dataset.kind = kind;
    hint.textContent = kind === "patch"
      ? "Click another patch, or a token to go back to the answer."
      : "Click a box or a token. Click elsewhere in the image for the vision tower's view.";
    root.ariaBusy = !same(wanted, model.get("view").choice);
    chips.forEach((chip, at) => (chip.ariaPressed = lit.includes(at)));
    marks.forEach((mark, at) => (mark.ariaPressed = items[at].tokens.includes(lit[0])));
    Object.assign(slider, { max: tower.layers - 1, value: layer ?? -1 });
    layerName.textContent = layer === null ? "all layers" : `layer ${layer}`;
    options(rows, "row", kind === "item" ? items[index].rows : []);
    options(heads, "head", [...Array(tower.heads).keys()]);
    if (kind === "patch") {
      const [[row, column], [down, across]] = [index, patches];
      Object.assign(cursor.style, placed([column / across, row / down, (column + 1) / across, (row + 1) / down]));
    }
  }

  function showView() {
    const view = model.get("view");
    showChoice();
    heat.src = view.heat;
    title.textContent = view.title;
    [...heads.children].slice(1).forEach((child, head) => {
      child.style.setProperty("--share", percent(view.heads[head] ?? 0));
      child.title = head in view.heads ? `${rounded(view.heads[head])} to the image` : "";
    });
    const parts = Object.entries(view.shares);
    shares.replaceChildren(
      make("div", "bar", {}, ...parts.map(([part, share]) =>
        make("span", "", { style: { width: percent(share), background: colours[part] } }))),
      ...parts.map(([part, share]) => make("span", "key", { style: { "--kind": colours[part] } }, `${part} ${rounded(share)}`)),
    );
    bins.replaceChildren(...view.rows.flatMap(distribution));
    send();
  }

  function distribution({ name, bars }) {
    const [best, peak] = bars.reduce((a, b) => (b[1] > a[1] ? b : a));
    const lines = bars.map(([bin, p]) => make("i", "", { style: { left: percent(bin / 1000), height: percent(p / peak) } }));
    return [make("span", "", {}, name), make("div", "axis", {}, ...lines), make("span", "", {}, `<${best}> ${rounded(peak)}`)];
  }

  function follow() {  // the choice may also be set in Python, or in another view of this widget
    wanted = model.get("choice");
    showChoice();
  }

  model.on("change:choice", follow);
  model.on("change:view", showView);
  showView();
  el.append(root);
  return () => {
    model.off("change:choice", follow);
    model.off("change:view", showView);
  };
}

export default { render };
