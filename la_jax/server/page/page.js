// What the controls do. Labels and file names only ever become text.

import { asCurl, asPython, events, post } from "./api.js";
import { colourOf, draw } from "./drawing.js";

const $ = (id) => document.getElementById(id);
const DEMO_CLASSES = "red square, green circle, blue triangle, yellow ring with a hole in it";
const STAGES = { waiting: "Waiting for the model…", encoding: "Reading the image", decoding: "Finding…" };

let server = {};
let file, image; // the one that is shown
let asked, result; // the latest request, and its result so far
let running, explaining; // their AbortControllers
let chosen, heatmap;

const say = (text) => ($("status").textContent = text);
const isShown = (item) => item.score >= $("score").valueAsNumber;
const everything = () => (result ? [...result.detections, ...result.points] : []);
const labels = () => [...new Set([...(asked?.fields.classes ?? []), ...everything().map((item) => item.label)])];

function complain(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function forget() {
  running?.abort();
  explaining?.abort();
  running = result = chosen = heatmap = undefined;
  showBusy(false);
  complain("");
}

async function choose(next) {
  forget();
  file = next;
  image = undefined;
  show();
  try {
    if (next.size > server.max_body * 1e6) throw new Error(`The file has over ${server.max_body} MB. Choose a smaller one.`);
    const request = { file: next, fields: {}, key: $("key").value };
    const loaded = await decoded(next).catch(async () => decoded(await (await post("v1/preview", request)).blob()));
    if (file !== next) return;
    image = loaded;
    say(`Chosen: ${next.name}`);
  } catch (error) {
    if (file !== next) return;
    file = undefined;
    say("");
    complain(`${next.name}: ${error.message}`);
  }
  show();
}

async function decoded(blob) {
  const loaded = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
  await loaded.decode().finally(() => URL.revokeObjectURL(loaded.src));
  return loaded;
}

function question() {
  const [task, words] = [$("task").value, $("words").value.trim()];
  if (task === "read_text") return { task };
  const classes = words.split(/[,，]/).map((name) => name.trim()).filter(Boolean);
  if (!classes.length) return null;
  return task === "detect" ? { classes } : { task, query: words };
}

async function find() {
  const fields = question();
  if (!file) return complain("Choose an image first. The samples will do."), $("file").focus();
  if (!fields) return complain("Type what to look for."), $("words").focus();
  forget();
  const own = (running = new AbortController());
  asked = { file, fields, key: $("key").value.trim() };
  showBusy(true);
  show();
  say(server.status === "loading" ? "The model is still loading…" : "Sending the image…");
  try {
    for await (const event of events(await post("v1/detect", { ...asked, fields: { ...fields, stream: true } }, own.signal))) {
      server.status = "ok";
      if (event.share === null) $("bar").removeAttribute("value");
      else $("bar").value = event.share;
      const isNews = event.result && (event.stage === "done" || event.result.answer !== result?.answer);
      if (isNews) (result = event.result), show();
      say(event.stage === "done" ? summary() : STAGES[event.stage] + (event.progress && ` (${event.progress})`));
    }
  } catch (error) {
    if (running !== own) return;
    say(own.signal.aborted ? "Stopped." : "");
    if (!own.signal.aborted) complain(error.message);
  }
  running = undefined;
  showBusy(false);
  show();
}

function summary() {
  const count = everything().length;
  return [
    count ? `Found ${count}.` : "Nothing was found. Try other words.",
    result.stop_reason === "length" ? "The answer was cut short, so there may be more." : "",
    result.unanswered ? `The model said nothing of: ${result.unanswered.join(", ")}.` : "",
  ].join(" ").trim();
}

async function explain(item) {
  explaining?.abort();
  [chosen, heatmap] = [item === chosen ? undefined : item, undefined];
  complain("");
  show();
  if (!chosen) return say(summary());
  const own = (explaining = new AbortController());
  say("Working out where the model looked…");
  try {
    const fields = { ...asked.fields, label: item.label, place: item.box ?? item.point };
    const reply = await (await post("v1/attention", { ...asked, fields }, own.signal)).json();
    if (own.signal.aborted) return;
    heatmap = reply.heatmap;
    say(`Where the model looked for ${item.label}. Choose it again to see all.`);
    show();
  } catch (error) {
    if (!own.signal.aborted) say(""), complain(error.message);
  }
}

function showBusy(isBusy) {
  if (!isBusy && document.activeElement === $("stop")) $("find").focus();
  $("stop").disabled = $("bar").hidden = !isBusy;
  $("bar").removeAttribute("value");
}

function show() {
  $("view").hidden = !image;
  $("empty").hidden = Boolean(image);
  $("results").hidden = !result;
  $("least").value = $("score").valueAsNumber.toFixed(2);
  const found = everything().filter(isShown);
  if (!found.includes(chosen)) explaining?.abort(), (chosen = heatmap = undefined);
  const names = labels();
  if (image) draw($("view"), image, { size: result?.image, found, labels: names, chosen, heatmap });
  const buttons = () => [...$("found").querySelectorAll("button")];
  const focused = buttons().indexOf(document.activeElement);
  $("found").replaceChildren(...found.map((item) => entry(item, names)));
  buttons()[focused]?.focus();
  if (!result) return;
  const least = $("score").valueAsNumber;
  const same = { ...asked, fields: { ...asked.fields, ...(least ? { min_score: least } : {}) } };
  $("curl").textContent = asCurl(same);
  $("python").textContent = asPython(same);
}

function entry(item, names) {
  const button = document.createElement("button");
  button.textContent = `${item.label || "(no label)"} ${item.score.toFixed(2)}`;
  button.style.borderLeftColor = colourOf(item.label, names);
  button.setAttribute("aria-pressed", item === chosen);
  button.disabled = Boolean(running);
  button.onclick = () => explain(item);
  const row = document.createElement("li");
  row.append(button);
  return row;
}

function download(blob, suffix) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = file.name.replace(/\.[^.]*$/, "") + suffix;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function showTask() {
  const { label, hint } = $("task").selectedOptions[0].dataset;
  $("words-row").hidden = !label;
  $("words-label").textContent = label ?? "";
  $("words").placeholder = server.demo ? "red square" : (hint ?? "");
}

$("form").onsubmit = (event) => (event.preventDefault(), find());
$("stop").onclick = () => running?.abort();
$("task").onchange = showTask;
$("score").oninput = show;
$("file").onchange = ({ target }) => target.files[0] && choose(target.files[0]);
$("save-drawing").onclick = () => $("view").toBlob((blob) => download(blob, "-boxes.png"));
$("save-json").onclick = () => {
  const shown = { ...result, detections: result.detections.filter(isShown), points: result.points.filter(isShown) };
  download(new Blob([JSON.stringify(shown, null, 1)], { type: "application/json" }), ".json");
};
for (const button of document.querySelectorAll("[data-sample]")) {
  button.onclick = async () => {
    try {
      const blob = await (await fetch(button.firstElementChild.src)).blob();
      if (!$("words").value) $("words").value = DEMO_CLASSES;
      $("file").value = "";
      await choose(new File([blob], `sample-${button.dataset.sample}.png`));
    } catch {
      complain("The server does not answer. Is it still running?");
    }
  };
}
for (const button of document.querySelectorAll("[data-copy]")) {
  button.onclick = async () => {
    const code = $(button.dataset.copy);
    try {
      await navigator.clipboard.writeText(code.textContent);
      say("Copied.");
    } catch { // browsers allow it only on localhost or with HTTPS
      getSelection().selectAllChildren(code);
      say("The text is selected: copy it with Ctrl+C.");
    }
  };
}
document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
document.onpaste = ({ clipboardData }) => clipboardData.files[0] && choose(clipboardData.files[0]);
document.ondragover = (event) => (event.preventDefault(), document.body.classList.add("dropping"));
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  if (event.dataTransfer.files[0]) choose(event.dataTransfer.files[0]);
  else complain("That is no file. Save the image first, and drop the file.");
};

showTask();
server = await fetch("health").then((reply) => reply.json()).catch(() => ({}));
$("key-row").hidden = !server.needs_key;
if (server.demo) $("about").textContent += ` This is the small demo model. It only finds and points to these: ${DEMO_CLASSES}.`;
showTask();
