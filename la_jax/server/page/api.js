// Calls to the server, and the same calls as text for a shell and for Python.

const address = (path) => new URL(path, document.baseURI).href;

/** A request is {file, fields, key}. Throws an Error whose message is for the user. */
export async function post(path, { file, fields, key }, signal) {
  const body = new FormData();
  body.append("image", file, "image");
  for (const [name, value] of Object.entries(fields)) {
    for (const each of [value].flat()) body.append(name, each);
  }
  let reply;
  try {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    reply = await fetch(address(path), { method: "POST", body, headers, signal });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The server does not answer. Is it still running?");
  }
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Error("The API key is missing or wrong. Type the server's key.");
  const refusal = await reply.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${reply.status}. Try again.`);
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the answer did. Try again.");
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.stage === "done") return;
    }
  }
}

export function asCurl({ file, fields, key }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [`curl ${address("v1/detect")}`];
  if (key) lines.push('-H "Authorization: Bearer $LA_JAX_API_KEY"');
  lines.push(`-F ${quoted(`image=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
  for (const [name, value] of Object.entries(fields)) {
    // -F would read a file for a value that starts with @ or <.
    for (const each of [value].flat()) lines.push(`--form-string ${quoted(`${name}=${each}`)}`);
  }
  return lines.join(" \\\n  ");
}

export function asPython({ file, fields, key }) {
  return [
    ...(key ? ["import os"] : []),
    "import httpx",
    "",
    "reply = httpx.post(",
    `    ${JSON.stringify(address("v1/detect"))},`,
    `    files={"image": open(${JSON.stringify(file.name)}, "rb")},`,
    `    data=${JSON.stringify(fields)},`,
    ...(key ? ['    headers={"Authorization": "Bearer " + os.environ["LA_JAX_API_KEY"]},'] : []),
    "    timeout=None,",
    ")",
    "print(reply.json())",
  ].join("\n");
}
