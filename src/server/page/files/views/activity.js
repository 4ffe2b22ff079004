// Plots of the server's last minute. It asks for /metrics only while they can be seen.

import { getMetrics } from "../api.js";
import { byId, html, setText, svg } from "../dom.js";
import * as format from "../format.js";
import { onDevice } from "../preferences.js";

const PERIOD_SECONDS = 1;
const SPAN_SECONDS = 60;
const HEIGHT = 100; // of a plot in its own units; across, a unit is a second

// A counter starts again with the server.
const rise = (now, before, name) => Math.max(now[name] - before[name], 0);

function toSample(now, before) {
  const seconds = now.seconds - before.seconds;
  const nGenerated = rise(now, before, "tokens_generated_total");
  // Generated tokens go through the model too.
  const nRead = Math.max(rise(now, before, "tokens_read_total") - nGenerated, 0);
  return {
    seconds: now.seconds,
    generated: nGenerated / seconds,
    prompt: nRead / seconds,
    running: now.jobs_running,
    waiting: Math.max(now.reserved_jobs - now.jobs_running, 0),
    pages: now.pages_used / now.pages,
    states: now.snapshots ? now.snapshots_used / now.snapshots : null,
  };
}

// Prompts are read many times faster than replies are written, so each of those has a scale of its own.
const PLOTS = [
  { title: "Generating", series: { generated: "tok/s" }, show: format.rate, leastTop: 10 },
  { title: "Reading", series: { prompt: "tok/s" }, show: format.rate, leastTop: 10 },
  { title: "Queue", series: { running: "running", waiting: "waiting" }, show: format.count, leastTop: 2 },
  { title: "Cache", series: { pages: "pages", states: "states" }, show: format.percent, leastTop: 1 },
];

// The next of 1, 2, 5, 10, 20, …
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= value);
}

function seriesView(name, unit, order, show) {
  const [area, line, value] = [svg("polygon"), svg("polyline"), html("b")];
  const label = html("span", { class: `series-${order}` }, value, ` ${unit}`);
  return {
    label,
    marks: svg("g", { class: `series-${order}` }, area, line),
    update(samples, top) {
      const last = samples.at(-1);
      label.hidden = last?.[name] === null;
      setText(value, last ? show(last[name]) : "–");
      const x = (sample) => SPAN_SECONDS - (last.seconds - sample.seconds);
      const points = label.hidden
        ? []
        : samples.map((sample) => [x(sample), HEIGHT * (1 - sample[name] / top)]);
      line.setAttribute("points", points.join(" "));
      area.setAttribute(
        "points",
        points.length ? [[points[0][0], HEIGHT], ...points, [SPAN_SECONDS, HEIGHT]].join(" ") : "",
      );
    },
  };
}

function plotView({ title, series, show, leastTop }) {
  const views = Object.entries(series).map(([name, unit], order) => seriesView(name, unit, order, show));
  const scale = html("small", { title: "The top of the scale" });
  const attributes = {
    viewBox: `0 0 ${SPAN_SECONDS} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const caption = html(
    "figcaption",
    {},
    html("span", {}, title, scale),
    views.map(({ label }) => label),
  );
  return {
    element: html(
      "figure",
      {},
      caption,
      svg(
        "svg",
        attributes,
        views.map(({ marks }) => marks),
      ),
    ),
    update(samples) {
      const top = roundUp(
        Math.max(leastTop, ...samples.flatMap((sample) => Object.keys(series).map((name) => sample[name]))),
      );
      setText(scale, show(top).replace(".0", ""));
      for (const view of views) view.update(samples, top);
    },
  };
}

export function openActivity() {
  const [section, toggle] = ["activity", "toggle-activity"].map(byId);
  const plots = PLOTS.map(plotView);
  const problem = html("p", { class: "hint" });
  let samples = [];
  let before = null;

  async function measure() {
    const now = { ...(await getMetrics()), seconds: performance.now() / 1000 };
    if (before) samples.push(toSample(now, before));
    samples = samples.filter((sample) => now.seconds - sample.seconds <= SPAN_SECONDS);
    before = now;
    setText(problem, "");
  }

  function forget(reason) {
    samples = [];
    before = null;
    setText(problem, reason);
  }

  async function tick() {
    if (section.hidden || document.hidden) forget("");
    else await measure().catch((error) => forget(`No figures: ${error.message}`));
    for (const plot of plots) plot.update(samples);
    setTimeout(tick, 1000 * PERIOD_SECONDS);
  }

  function setShown(isShown) {
    section.hidden = !isShown;
    toggle.ariaExpanded = isShown;
    onDevice.set("showsActivity", isShown);
  }

  section.append(...plots.map(({ element }) => element), problem);
  toggle.addEventListener("click", () => setShown(section.hidden));
  setShown(Boolean(onDevice.get("showsActivity")));
  tick();
}
