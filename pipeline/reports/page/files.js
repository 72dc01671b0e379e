// The output's files. Each shows its full path, and is a link where this copy of the page can reach it.

const RUN_FOLDER = `runs/${runs.at(-1)}`;
const encodePath = (path) => path.toWellFormed().split("/").map(encodeURIComponent).join("/");

function outputAddress() {
  // A signed address opens this one file only.
  if (location.pathname.endsWith(`/${RUN_FOLDER}/report.html`) && !location.search) return "../..";
  return location.protocol === "file:" && output.startsWith("/") ? `file://${encodePath(output)}` : null;
}

function fileLink(path, text, view = "") {
  const root = outputAddress();
  return root ? html("a", { href: `${root}/${encodePath(path)}${view}` }, text) : text;
}

function copyButton(node, what) {
  const button = html("button", { "aria-label": `Copy ${what}` }, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(node);
    // The clipboard's newer interface is missing on a page that is served without TLS.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  return button;
}

function fullPath(what, path, opens = path) {
  const code = html("code", {}, fileLink(opens, `${output}/${path}`));
  return html("p", { class: "path" }, code, copyButton(code, `the ${what}'s path`));
}

function logWithTail(log) {
  const tail = Object.hasOwn(tails, log) && html("pre", { class: "tail", tabindex: 0 }, tails[log]);
  return [fullPath("log", `${RUN_FOLDER}/${log}`), tail];
}

// A tail has no height until it is shown.
function showEndsOfTails(within) {
  for (const tail of within.querySelectorAll(".tail")) tail.scrollTop = tail.scrollHeight;
}

for (const box of document.querySelectorAll("[data-log]")) {
  fill(box, {}, logWithTail(box.dataset.log));
  box.ontoggle = () => showEndsOfTails(box);
}
for (const name of document.querySelectorAll("[data-file]")) {
  name.replaceChildren(fileLink(name.dataset.file, name.textContent));
}
