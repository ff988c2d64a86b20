// Renders model output from Markdown to DOM nodes. HTML stays text, and no image is ever loaded.
// Nesting depth and span lengths are bounded, so that no reply can make the page hang.

import { copyButton, element } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const LATE_FENCE = /^([^`]*:) *(```\w*) *$/; // models sometimes open a code fence at the end of a sentence
const FORMULA = /^ *(\\\[|\$\$) *$/;
const UNDERLINE = /^={3,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const ALIGNMENT = /^:?-+:?$/;

/** Renders into `parent`, reusing the blocks that have not changed since the last call. */
export function drawMarkdown(parent, text) {
  const blocks = split(text.split(/\r\n?|\n/), 0);
  while (parent.children.length > blocks.length) parent.lastChild.remove();
  for (const [index, { source, build }] of blocks.entries()) {
    const drawn = parent.children[index];
    if (drawn?.source !== source) (drawn ? patch(drawn, build()) : parent.appendChild(build())).source = source;
  }
}

/** Updates `node` to match `fresh`, in place where possible, so that clicks and selections survive streaming. */
function patch(node, fresh) {
  if (node.nodeName === "BUTTON" && fresh.nodeName === "BUTTON") return node;
  if (node instanceof Text && fresh instanceof Text && fresh.data.startsWith(node.data)) {
    node.appendData(fresh.data.slice(node.length));
    return node;
  }
  if (!node.cloneNode().isEqualNode(fresh.cloneNode())) {
    node.replaceWith(fresh);
    return fresh;
  }
  const [drawn, wanted] = [[...node.childNodes], [...fresh.childNodes]];
  for (const extra of drawn.slice(wanted.length)) extra.remove();
  wanted.forEach((child, index) => (drawn[index] ? patch(drawn[index], child) : node.append(child)));
  return node;
}

// Each parser takes the lines and an index. If its kind of block starts there, it returns the index
// after that block, and a function that builds the block's element.
const BLOCK_PARSERS = [fenced, formula, heading, rule, quote, list, table, indented];

function split(lines, depth) {
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    let found = null;
    for (const parse of depth < MAX_DEPTH ? BLOCK_PARSERS : []) found ??= parse(lines, at, depth);
    const [end, build] = found ?? paragraph(lines, at);
    blocks.push({ source: lines.slice(at, end).join("\n"), build });
    at = end;
  }
  return blocks;
}

const nested = (lines, depth) => split(lines, depth + 1).map((block) => block.build());
const indentOf = (line) => /^ */.exec(line)[0].length;
const outdent = (line, most) => line.slice(Math.min(indentOf(line), most));

function runOf(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function fenced(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  // Models nest code blocks inside a "markdown" block with the same fence length, so track the nesting.
  const nests = ["markdown", "md"].includes(language);
  let open = 1;
  const end = runOf(lines, at + 1, (line) => {
    const [, its, marks = "", rest] = FENCE.exec(line) ?? [];
    if (marks.startsWith(fence) && its.length < indent.length + 4) open += rest ? +nests : -1;
    return open > 0;
  });
  return [end + 1, () => code(lines.slice(at + 1, end).map((line) => outdent(line, indent.length)), language)];
}

function indented(lines, at, depth) {
  if (depth > 0 || indentOf(lines[at]) < 4) return null;
  let end = runOf(lines, at, (line) => !line.trim() || indentOf(line) >= 4);
  while (!lines[end - 1].trim()) end--;
  return [end, () => code(lines.slice(at, end).map((line) => outdent(line, 4)), "")];
}

function formula(lines, at) {
  if (!FORMULA.test(lines[at])) return null;
  const end = runOf(lines, at + 1, (line) => !/(\\\]|\$\$)$/.test(line.trim())) + 1;
  return [end, () => element("p", {}, lines.slice(at, end).join("\n"))];
}

function code(lines, language) {
  const text = element("code", {}, lines.join("\n"));
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(() => text.textContent));
  return element("figure", { className: "code" }, caption, element("pre", { tabIndex: 0 }, text));
}

function heading(lines, at) {
  if (UNDERLINE.test(lines[at + 1] ?? "")) return [at + 2, () => element("h3", {}, inline(lines[at]))];
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [at + 1, () => element(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text.replace(/ #+ *$/, "")))];
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? [at + 1, () => element("hr")] : null;
}

function quote(lines, at, depth) {
  const end = runOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at ? [end, () => element("blockquote", {}, nested(inner, depth))] : null;
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const numbered = (item) => /\d/.test(item[2]);
  const items = [];
  let item = first;
  while (item && numbered(item) === numbered(first) && !RULE.test(lines[at])) {
    // Models often indent less than the marker is wide, so any deeper line belongs to the item.
    const width = item[0].length, least = item[1].length + 2;
    const end = runOf(lines, at + 1, (line) => !line.trim() || /^\t/.test(line) || indentOf(line) >= least);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line.replace(/^\t/, "    "), width));
    items.push([lines[at].slice(width), ...rest]);
    item = ITEM.exec(lines[(at = end)] ?? "");
  }
  const [tag, properties] = numbered(first) ? ["ol", { start: parseInt(first[2]) }] : ["ul", {}];
  return [at, () => element(tag, properties, items.map((its) => element("li", {}, nested(its, depth))))];
}

const cellsOf = (line) =>
  line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));

const startsTable = (lines, at) =>
  lines[at].includes("|") && lines[at + 1]?.includes("|") && cellsOf(lines[at + 1]).every((cell) => ALIGNMENT.test(cell));

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const end = runOf(lines, at + 2, (line) => line.includes("|"));
  const sides = cellsOf(lines[at + 1]).map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right"));
  const row = (tag, line) =>
    element("tr", {}, cellsOf(line).map((cell, i) => element(tag, { className: sides[i] ?? "" }, inline(cell.replace(/<br ?\/?>/g, "\n")))));
  return [end, () => element("div", { className: "table", tabIndex: 0 }, element("table", {},
    element("thead", {}, row("th", lines[at])),
    element("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)))))];
}

function paragraph(lines, at) {
  const starts = (line, i) => [FENCE, FORMULA, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line)) || startsTable(lines, i);
  const end = runOf(lines, at + 1, (line, i) => line.trim() && !starts(line, i) && !LATE_FENCE.test(lines[i - 1]));
  const [, before, fence] = LATE_FENCE.exec(lines[end - 1]) ?? [];
  if (fence) lines.splice(end - 1, 1, before, fence);
  return [end, () => element("p", {}, inline(lines.slice(at, end).join("\n")))];
}

const SPAN = new RegExp([
  /(?<verbatim>\\\([^]{1,500}?\\\)|\\\[[^]{1,500}?\\\]|\$\$[^]{1,500}?\$\$)/,
  /\\(?<escaped>[\\`*_~#|<>!$+.-])/,
  /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^]{1,500}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]]{1,500})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
  /(?<bare>\bhttps?:\/\/(?:[^\s<>()*`]|\([^\s()]{1,200}\)){1,2000}(?<![.,;:!?'"\]]))/,
  /(?<![\w)\]])\*\*(?<strong>[^\s][^]{0,1500}?)(?<!\s)\*\*(?!\*)/, // but not the powers of a**2 + b**2
  /(?<![\w*])\*(?<em>[^\s*](?:[^*]|\*\*){0,500}?)(?<!\s)\*(?![\w*])/,
  /(?<!\w)_(?<underscored>[^\s_][^_]{0,500}?)(?<!\s)_(?!\w)/,
  /~~(?<del>[^\s~][^]{0,500}?)~~/,
].map((kind) => kind.source).join("|"), "g");

function inline(text, depth = 0) {
  const nodes = [];
  let done = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    nodes.push(text.slice(done, match.index), span(match.groups, depth + 1));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span({ verbatim, escaped, code, label, target, bare, strong, em, underscored, del }, depth) {
  if (verbatim || escaped) return verbatim ?? escaped;
  if (code) return element("code", {}, code);
  if (target || bare) {
    const link = { href: target ?? bare, title: target ?? "", target: "_blank", rel: "noopener noreferrer" };
    return element("a", link, bare ?? inline(label, MAX_DEPTH - 1));
  }
  return element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em ?? underscored, depth));
}
