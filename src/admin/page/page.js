// The live page. Everything from the server goes in as text nodes, never as markup.

/**
 * @typedef {Node | string} Child
 * @typedef {{unix_time: number, client_p99_ms: number?, probe_p99_ms: number?, target_ms: number,
 *   used_share: number, changed_per_second: number}} Second
 * @typedef {{estimate: number, low: number, high: number}} Interval
 * @typedef {{label: string, keys: number, bytes: number?, with_ttl: number}} Band
 * @typedef {{prefix: string, is_giant: boolean, keys: Interval, bytes: Interval?, no_ttl_share: number,
 *   median_idle_seconds: number?}} Prefix
 * @typedef {{id: number, keys: number, sampled: number, exact: boolean, command: string,
 *   prefixes: Prefix[], by_size: Band[], by_type: Band[], by_ttl: Band[], by_idle: Band[],
 *   by_frequency: Band[], findings: {text: string, command: string}[]}} Sample
 * @typedef {{id: number, state: string, command: string, dry_run: boolean, progress: number?,
 *   matched: number, changed: number, eta_seconds: number?, remarks: string[]}} Job
 * @typedef {{place: string, servers: {server: string, error: string?, seconds: Second[]}[],
 *   jobs: Job[], sample: Sample?}} View
 */

const KEY = new URLSearchParams(location.search).get("key") ?? "";
const SPAN_SECONDS = 180;
const MARGIN = 56;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @type {(number: number) => string} */
const bytes = (number) => compact.format(number).replace("B", "G").replace("K", "k") + "B";
/** @type {(number: number | null | undefined) => string} */
const latency = (number) => (number == null ? "–" : `${number.toFixed(2)} ms`);
/** @type {(share: number) => string} */
const percent = (share) => `${Math.floor(share * 100)}%`;

/** @type {(seconds: number?) => string} */
function duration(seconds) {
  if (seconds == null) return "–";
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 1.5 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

/** @type {(tag: string, className: string, ...children: Child[]) => HTMLElement} */
function html(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: Child[]) => Element} */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(share: number) => HTMLElement} */
function meter(share) {
  const fill = html("div", "");
  fill.style.width = `${100 * share}%`;
  return html("div", "meter", fill);
}

/**
 * A heading that starts with ">" aligns its column to the right.
 * @type {(headings: string[], rows: Child[][]) => HTMLElement}
 */
function table(headings, rows) {
  /** @type {(tag: string, cells: Child[]) => HTMLElement} */
  const row = (tag, cells) =>
    html("tr", "", ...cells.map((cell, at) => html(tag, headings[at].startsWith(">") ? "number" : "", cell)));
  const head = row("th", headings.map((heading) => heading.replace(">", "")));
  return html("table", "", head, ...rows.map((cells) => row("td", cells)));
}

/**
 * @type {(seconds: Second[], width: number, height: number, label: (value: number) => string,
 *   series: Record<string, (second: Second) => number?>, ceiling: number) => Element}
 */
function chart(seconds, width, height, label, series, ceiling) {
  const now = seconds.at(-1)?.unix_time ?? 0;
  const highest = Math.max(...Object.values(series).flatMap((value) => seconds.map((second) => value(second) ?? 0)));
  // One stall must not flatten the rest, so the axis stops at the ceiling.
  const wanted = Math.min(highest, ceiling) * 1.1 || 10;
  const magnitude = 10 ** Math.floor(Math.log10(wanted));
  const top = magnitude * ([1, 1.2, 1.6, 2, 3, 4, 6, 8].find((step) => step * magnitude >= wanted) ?? 10);
  /** @type {(time: number) => number} */
  const x = (time) => width - ((now - time) / SPAN_SECONDS) * (width - MARGIN);
  /** @type {(value: number) => number} */
  const y = (value) => height - 18 - (Math.min(value, top) / top) * (height - 28);
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: MARGIN, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: MARGIN - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const times = [3, 2, 1, 0].map((minutes) =>
    svg("text", { x: x(now - 60 * minutes), y: height - 3, "text-anchor": minutes ? "start" : "end" }, minutes ? `${minutes} min ago` : "now"),
  );
  const lines = Object.entries(series).map(([className, value]) => {
    const known = seconds.filter((second) => value(second) != null);
    const points = known.map((second) => `${x(second.unix_time)},${y(value(second) ?? 0)}`).join(" ");
    const ends = [known.at(-1), known[0]].map((second) => `${x(second?.unix_time ?? now)},${y(0)}`).join(" ");
    return svg("g", { class: className }, svg("polygon", { class: "area", points: `${points} ${ends}` }), svg("polyline", { class: "line", points }));
  });
  return svg("svg", { height, role: "img", "aria-label": Object.keys(series)[0] }, ...grid, ...times, ...lines);
}

/** @type {(server: View["servers"][0], width: number) => Child[]} */
function serverCard({ server, error, seconds }, width) {
  const last = seconds.at(-1);
  /** @type {(second: Second) => number?} */
  const p99 = (second) => second.client_p99_ms ?? second.probe_p99_ms;
  /** @type {(className: string, value: string, name: string) => HTMLElement} */
  const figure = (className, value, name) => html("div", "", html("b", className, value), html("span", "", name));
  return [
    html("h2", "", server, " ", html("span", "bad", error ?? "")),
    html(
      "div",
      "figures",
      figure("latency", latency(last && p99(last)), last?.client_p99_ms == null ? "probe p99" : "client p99"),
      figure("warn", latency(last?.target_ms), "target"),
      figure("rate", whole.format(last?.changed_per_second ?? 0), "keys changed a second"),
      figure("", percent(last?.used_share ?? 0), "of the server's time"),
    ),
    chart(seconds, width, 150, (value) => `${compact.format(value)} ms`, { latency: p99, warn: (second) => second.target_ms }, 3 * (last?.target_ms ?? 1)),
    chart(seconds, width, 110, (value) => `${compact.format(value)}/s`, { rate: (second) => second.changed_per_second }, Infinity),
  ];
}

/** @type {(job: Job) => Child[]} */
function jobRow(job) {
  const verbs = job.state === "running" ? ["Pause", "Cancel"] : ["paused", "interrupted", "failed"].includes(job.state) ? ["Resume", "Cancel"] : [];
  const buttons = verbs.map((verb) => {
    const button = html("button", "", verb);
    button.onclick = () => control(job.id, verb.toLowerCase());
    return button;
  });
  const remarks = job.remarks.map((remark) => html("p", job.state === "failed" ? "bad" : "warn", remark));
  return [
    String(job.id),
    html("span", `pill ${job.state}`, job.state),
    html("div", "", html("code", "", job.command), ...remarks),
    meter(job.progress ?? 0),
    whole.format(job.matched),
    job.dry_run ? "–" : whole.format(job.changed),
    duration(job.eta_seconds),
    html("div", "", ...buttons),
  ];
}

/** @type {(interval: Interval?, format: (number: number) => string) => Child} */
function estimate(interval, format) {
  if (!interval) return "–";
  const range = interval.low === interval.high ? "" : ` ${format(interval.low)}–${format(interval.high)}`;
  return html("span", "", format(interval.estimate), html("span", "faint", range));
}

/** @type {(sample: Sample) => Child[]} */
function sampleReport(sample) {
  /** @type {(row: Prefix) => number} */
  const weight = (row) => (row.bytes ?? row.keys).estimate;
  const heaviest = Math.max(...sample.prefixes.map(weight));
  const prefixes = sample.prefixes.map((row) => [
    html("span", "", html("code", "", row.prefix), html("span", "faint", row.is_giant ? " one giant key" : "")),
    estimate(row.keys, compact.format),
    estimate(row.bytes, bytes),
    meter(weight(row) / heaviest),
    percent(row.no_ttl_share),
    duration(row.median_idle_seconds),
  ]);
  const kinds = { Size: sample.by_size, Type: sample.by_type, TTL: sample.by_ttl, "Idle time": sample.by_idle, "LFU frequency": sample.by_frequency };
  const bands = Object.entries(kinds)
    .filter(([, rows]) => rows.length > 0)
    .map(([title, rows]) => {
      const most = Math.max(...rows.map((row) => row.keys));
      const cells = rows.map((row) => [row.label, compact.format(row.keys), row.bytes == null ? "–" : bytes(row.bytes), meter(row.keys / most)]);
      return table([title, ">keys", ">memory", ""], cells);
    });
  const how = sample.exact ? "exact figures" : `${whole.format(sample.sampled)} sampled, with 95% intervals`;
  return [
    html("p", "faint", `Job ${sample.id}, `, html("code", "", sample.command), `: ${whole.format(sample.keys)} keys, ${how}`),
    ...sample.findings.map((finding) => html("div", "finding", html("p", "", finding.text), html("code", "", finding.command))),
    table(["Prefix", ">keys", ">memory", "", ">no TTL", ">median idle"], prefixes),
    html("div", "bands", ...bands),
  ];
}

/** @type {(view: View) => void} */
function show(view) {
  byId("place").textContent = view.place;
  const cards = view.servers.map(() => html("section", ""));
  const scrolled = scrollY;
  byId("servers").replaceChildren(...cards);
  view.servers.forEach((server, at) => cards[at].append(...serverCard(server, cards[at].clientWidth - 40)));
  // A button that is replaced between press and release would lose the click.
  if (!document.querySelector("button:active")) {
    const headings = ["#", "State", "Job", "Progress", ">matched", ">changed", ">left", ">"];
    byId("jobs").replaceChildren(view.jobs.length ? table(headings, view.jobs.map(jobRow)) : html("p", "faint", "No jobs yet."));
  }
  const shown = String(view.sample?.id);
  if (byId("sample").dataset.shown !== shown) {
    byId("sample").dataset.shown = shown;
    byId("sample").replaceChildren(...(view.sample ? sampleReport(view.sample) : [html("p", "faint", "None yet. Run ", html("code", "", "slacktide sample"), ".")]));
  }
  scrollTo(scrollX, scrolled);
}

/** @type {(method: string, route: string) => Promise<unknown>} */
async function call(method, route) {
  const response = await fetch(`/v1/${route}`, { method, headers: { Authorization: `Bearer ${KEY}` } });
  const body = await response.json();
  if (!response.ok) throw new Error(response.status === 401 ? "signed out: run slacktide status for a new link" : body.error);
  return body;
}

/** @type {(error: unknown) => string} */
const explain = (error) => (error instanceof Error && !(error instanceof TypeError) ? error.message : "the sidecar does not answer");

/** @type {(id: number, verb: string) => Promise<void>} */
async function control(id, verb) {
  if (verb === "cancel" && !confirm(`Cancel job ${id}? It cannot be resumed.`)) return;
  byId("refusal").textContent = await call("POST", `jobs/${id}/${verb}`).then(() => "", explain);
  await refresh();
}

async function refresh() {
  const problem = await call("GET", "view").then((view) => show(/** @type {View} */ (view)), explain);
  Object.assign(byId("link"), { textContent: problem ?? "live", className: `pill ${problem ? "bad" : "live"}` });
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, 1000));
}
