// Draws the charts whose data the page holds.
"use strict";

const CONFIG = { responsive: true, displayModeBar: false };
const BARS_PER_PAGE = 10;
const LABEL_PIXELS_PER_LETTER = 6.9;

function themed(layout) {
  const style = getComputedStyle(document.documentElement);
  const [ink, rule, paper] = ["--ink", "--rule", "--paper"].map((n) => style.getPropertyValue(n));
  // With fixed ranges, a swipe on a phone scrolls the page.
  const fixedrange = matchMedia("(pointer: coarse)").matches;
  const axis = { automargin: true, gridcolor: rule, zerolinecolor: "#8b949e", fixedrange };
  return {
    height: 320,
    margin: { l: 4, r: 12, t: 8, b: 4 },
    font: { family: "system-ui, sans-serif", size: 12, color: ink },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    hoverlabel: { align: "left" },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    template: { layout: { xaxis: axis, yaxis: axis } },
    ...layout,
  };
}

function drawCharts(parent, charts) {
  const plots = charts.map(() => element("div", { className: "plot" }));
  const figures = charts.map(({ title }, index) =>
    element("figure", {}, ...(title ? [element("figcaption", {}, title)] : []), plots[index]),
  );
  parent.append(element("div", { className: "charts" }, ...figures));
  charts.forEach(({ data, layout }, i) => Plotly.newPlot(plots[i], data, themed(layout), CONFIG));
}

function drawViews(parent, views) {
  const options = views.map(({ name }) => element("option", {}, name));
  const choice = element("select", { ariaLabel: "Run", disabled: views.length < 2 }, ...options);
  const stage = element("div");
  choice.selectedIndex = Math.max(views.findIndex((view) => view.opens_first), 0);
  parent.append(choice, stage);
  choice.onchange = () => {
    const { name, charts, lines } = views[choice.selectedIndex];
    stage.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
    stage.replaceChildren(element("ul", {}, ...lines.map((line) => element("li", {}, line))));
    // A narrow list shows only the beginning of a name.
    if (name.length * LABEL_PIXELS_PER_LETTER > choice.clientWidth - 50) {
      stage.prepend(element("p", { className: "lead" }, name));
    }
    drawCharts(stage, charts);
  };
  choice.onchange();
}

// Escapes and wraps a label: plotly.js interprets tags and does not wrap.
function wrapped(text, letters) {
  const lines = text.match(new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S{${letters}}`, "g"));
  return (lines ?? []).map((line) => element("i", {}, line).innerHTML);
}

// Each label goes above its bar, so that it also fits on a phone.
function barChart({ unit, totals, parts }, runs, labels, width) {
  // A hidden page has no width.
  const letters = Math.max(Math.floor((width - 20) / LABEL_PIXELS_PER_LETTER), 30);
  const texts = labels.map((label) => wrapped(label, letters).slice(0, 12));
  let depth = 0;
  const y = texts.map((lines) => (depth += 15.6 * lines.length + 26));
  const bar = (name, sizes, options) => ({
    type: "bar",
    orientation: "h",
    name,
    y,
    x: runs.map((run) => sizes[run]),
    width: 16,
    hovertemplate: `${name}: %{x:,} ${unit}<extra></extra>`,
    ...options,
  });
  const lengthOf = (run) => parts.reduce((sum, { sizes }) => sum + sizes[run], 0);
  const longest = Math.max(...runs.map((run) => Math.max(totals[run], lengthOf(run))));
  const valueOf = (size) => ((size / longest) * width > 34 ? `${+size.toPrecision(3)}` : "");
  const data = parts.map(({ name, colour, sizes }) =>
    bar(name, sizes, {
      marker: { color: colour },
      text: runs.map((run) => valueOf(sizes[run])),
      textposition: "inside",
      insidetextanchor: "middle",
      constraintext: "none",
      textangle: 0,
      textfont: { size: 11 },
    }),
  );
  if (runs.some((run) => totals[run])) {
    const marker = { color: "#8b949e22", line: { color: "#8b949e", width: 1 } };
    data.unshift(bar("device total", totals, { base: 0, marker, legendrank: 2000 }));
  }
  const label = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", align: "left" };
  const layout = {
    barmode: "stack",
    showlegend: true,
    height: depth + (width < 600 ? 140 : 100),
    xaxis: { ticksuffix: ` ${unit}`, automargin: true, showgrid: false, rangemode: "tozero" },
    yaxis: { visible: false, range: [depth + 14, 8], fixedrange: true },
    annotations: texts.map((lines, row) => ({
      ...label,
      y: y[row] - 7,
      text: lines.join("<br>"),
      showarrow: false,
    })),
  };
  return [data, themed(layout)];
}

function drawBars(parent, bars) {
  const plot = parent.appendChild(element("div", { className: "plot" }));
  const caption = parent.appendChild(element("p", { className: "lead" }));
  const textOf = (run) => [...bars.labels[run], bars.keywords[run]].join(" ");
  let [shown, width] = [[], 0];
  const draw = (runs) => {
    [shown, width] = [runs, parent.clientWidth];
    const marks = runs.map((run) => bars.labels[run]);
    const isShared = (mark) => marks.length > 1 && marks.every((own) => own.includes(mark));
    const shared = (marks[0] ?? []).filter(isShared).join(" ");
    caption.textContent = shared && `All on this page: ${shared}`;
    const labels = marks.map((own) => own.filter((mark) => !isShared(mark)).join(" "));
    const [data, layout] = barChart(bars, runs, labels, width);
    plot.style.height = `${layout.height}px`;
    Plotly.react(plot, data, layout, CONFIG);
  };
  paginate(plot, [...bars.labels.keys()], BARS_PER_PAGE, textOf, draw);
  new ResizeObserver(() => parent.clientWidth !== width && draw(shown)).observe(parent);
}

for (const place of document.querySelectorAll("[data-draw]")) {
  const draw = { bars: drawBars, charts: drawCharts, views: drawViews }[place.dataset.draw];
  draw(place, JSON.parse(place.firstElementChild.textContent));
}
