// The image on a canvas, with its boxes, its points and a map of attention.

const COLOURS = ["#d1143f", "#0a7d35", "#1f56d6", "#8a6a00", "#8422bf", "#00798a", "#b84e00", "#b31f97"];
const LEAST_SIDE = 900; // a small image is enlarged, so that its labels are sharp
const MOST_SIDE = 4096;
const MOST_TAGS = 40; // more would hide the image

export const colourOf = (label, labels) => COLOURS[Math.max(labels.indexOf(label), 0) % COLOURS.length];

/** `size` is that of the image that the places are in. */
export function draw(canvas, image, { size, found = [], labels = [], chosen, heatmap }) {
  const longer = Math.max(image.naturalWidth, image.naturalHeight);
  const side = Math.min(Math.max(longer, LEAST_SIDE), MOST_SIDE);
  canvas.width = Math.max(Math.round((image.naturalWidth * side) / longer), 1);
  canvas.height = Math.max(Math.round((image.naturalHeight * side) / longer), 1);
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  if (heatmap) pen.drawImage(spotlight(heatmap), 0, 0, canvas.width, canvas.height);
  for (const item of heatmap ? [chosen] : found) {
    const place = (item.box ?? item.point).map((value) => (value * canvas.width) / size.width);
    const tag = found.length <= MOST_TAGS || item === chosen;
    mark(pen, place, colourOf(item.label, labels), tag && `${item.label.slice(0, 48)} ${item.score.toFixed(2)}`, side / 300);
  }
}

function mark(pen, [x1, y1, x2, y2], colour, tag, unit) {
  pen.beginPath();
  if (x2 === undefined) pen.arc(x1, y1, 3 * unit, 0, 2 * Math.PI);
  else pen.rect(x1, y1, x2 - x1, y2 - y1);
  for (const [style, width] of [["#fff", 2 * unit], [colour, unit]]) {
    Object.assign(pen, { strokeStyle: style, lineWidth: width }).stroke();
  }
  if (!tag) return;
  pen.font = `600 ${7 * unit}px system-ui, sans-serif`;
  const [width, height] = [pen.measureText(tag).width + 3 * unit, 10 * unit];
  const left = Math.max(Math.min(x1, pen.canvas.width - width), 0);
  const top = Math.max(y1 - height - (x2 === undefined ? 4 * unit : 0), 0);
  Object.assign(pen, { fillStyle: colour }).fillRect(left, top, width, height);
  Object.assign(pen, { fillStyle: "#fff", textBaseline: "middle" }).fillText(tag, left + 1.5 * unit, top + height / 2);
}

/** Dims what the model did not look at, and leaves every hue as it is. */
function spotlight(rows) {
  const canvas = Object.assign(document.createElement("canvas"), { width: rows[0].length, height: rows.length });
  const values = rows.flat();
  const most = values.reduce((a, b) => Math.max(a, b), 1e-9);
  const pixels = new ImageData(canvas.width, canvas.height);
  values.forEach((value, at) => (pixels.data[4 * at + 3] = 170 * (1 - Math.sqrt(value / most))));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}
