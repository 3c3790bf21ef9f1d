// Sorting, filtering and paging, for tables and lists of any length.
"use strict";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// 708992 finds 708,992.
const searchable = (text) => text.toLowerCase().replace(/(?<=\d),(?=\d{3})/g, "");
// A setting's number is taken whole, so that max_num_seqs=1 does not find 128.
const holds = (text, word) => `${text} `.includes(/=[\d.]+$/.test(word) ? `${word} ` : word);

// Calls `show` with one page of `items`. Returns a function to call after reordering them.
function paginate(before, items, size, textOf, show) {
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const place = element("span");
  const back = element("button", { ariaLabel: "Previous page" }, "‹");
  const next = element("button", { ariaLabel: "Next page" }, "›");
  let start = 0;

  function turnTo(first, count = size) {
    const words = searchable(filter.value).split(/\s+/).filter(Boolean);
    const has = (item) => words.every((word) => holds(searchable(textOf(item)), word));
    const matches = items.filter(has);
    const end = Math.min(first + count, matches.length);
    const [from, to, total] = [first + 1, end, matches.length].map((n) => n.toLocaleString("en"));
    start = first;
    place.textContent = matches.length ? `${from}–${to} of ${total}` : "no match";
    back.disabled = start === 0;
    next.disabled = end === matches.length;
    show(matches.slice(start, end));
  }

  filter.oninput = () => turnTo(0);
  back.onclick = () => turnTo(start - size);
  next.onclick = () => turnTo(start + size);
  if (items.length > size) {
    addEventListener("beforeprint", () => turnTo(0, items.length));
    addEventListener("afterprint", () => turnTo(0));
    before.before(element("div", { className: "controls" }, filter, place, back, next));
  }
  turnTo(0);
  return () => turnTo(0);
}

const UNITS = { KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30 };

// Null for what is unknown, which sorts last either way.
function sortKey(cell) {
  const text = cell.textContent;
  if (text === "-") return null;
  if (cell.classList.contains("text")) return text;
  const [number, unit] = text.replace(/[,<]/g, "").split(" ");
  return (parseFloat(number) || 0) * (UNITS[unit] ?? 1);
}

function makeSortable(headings, rows, refresh) {
  const collator = new Intl.Collator("en", { numeric: true });
  const order = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  headings.forEach((heading, column) => {
    heading.onclick = () => {
      const direction = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach((each) => each.removeAttribute("aria-sort"));
      heading.ariaSort = direction > 0 ? "ascending" : "descending";
      const keys = new Map(rows.map((row) => [row, sortKey(row.cells[column])]));
      rows.sort((first, second) => {
        const [a, b] = [keys.get(first), keys.get(second)];
        return a === null || b === null ? (a === null) - (b === null) : direction * order(a, b);
      });
      refresh();
    };
  });
}

for (const list of document.querySelectorAll(".list")) {
  const holder = list.querySelector(".items");
  const items = [...holder.children];
  const texts = (item) => [...(item.cells ?? [item])].map((part) => part.textContent);
  const textOf = (item) => [...texts(item), item.dataset.keywords ?? ""].join(" ");
  const refresh = paginate(list, items, Number(list.dataset.page), textOf, (page) => {
    page.forEach((item) => item.removeAttribute("hidden"));
    holder.replaceChildren(...page);
  });
  makeSortable([...list.querySelectorAll("th")], items, refresh);
}
