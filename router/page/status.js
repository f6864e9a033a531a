// Draws /admin/status once a second.

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;
const GOAL = 0.9; // the attainment at which capacity is measured
const OUTCOMES = [
  ["met", "good", ["met"]],
  ["late", "warn", ["slow_ttft", "slow_tpot"]],
  ["refused", "idle", ["refused"]],
  ["failed", "bad", ["failed"]],
];

const sum = (values) => values.reduce((total, value) => total + value, 0);
const countOf = (results, names) => sum(names.map((name) => results[name] ?? 0));
const percent = (share) => (share == null ? "–" : `${Math.floor(share * 1000 + 1e-6) / 10}%`);
const note = (...children) => element("div", "note", ...children);
const legend = (items) =>
  element("div", "note legend", ...items.map(([tone, text]) => element("span", tone, text)));

function bar(tone, side, share) {
  const node = element("i", tone);
  node.style[side] = `${share * 100}%`;
  return node;
}

function tile(title, value, unit, detail, tone = "") {
  const figure = element("div", `figure ${tone}`, value, unit && element("small", "", unit));
  return element("section", "card tile", element("h2", "", title), figure, detail);
}

function latencyTile(title, medianMs, p99Ms, targetMs) {
  const target = targetMs ? `target\xa0${number(targetMs)}\xa0ms` : "no\xa0target";
  const detail = note(p99Ms != null && `p99 ${number(p99Ms)} ms · `, target);
  return tile(title, number(medianMs), medianMs != null && "ms median", detail);
}

function tiles({ last_minute: last, targets, in_flight, waiting }) {
  const judged = sum(Object.values(last.results));
  const tone = last.attainment == null ? "" : last.attainment >= GOAL ? "good" : "warn";
  const attained = judged ? `${number(last.results.met)} of ${number(judged)}` : "no requests";
  const tiers = Object.entries(last.cache_hit_rate_by_tier);
  const hits = legend(tiers.map(([tier, share]) => [tier, `${tier} ${Math.round(share * 100)}%`]));
  const input = note(`${number(last.input_tokens_per_s)} in · ${number(last.requests_per_s)} requests/s`);
  return element(
    "div",
    "tiles",
    tile("Attainment", percent(last.attainment), "", note(`${attained} in the last minute`), tone),
    latencyTile("Time to first token", last.ttft_p50_ms, last.ttft_p99_ms, targets.ttft_ms),
    latencyTile("Time per output token", last.tpot_p50_ms, last.tpot_p99_ms, targets.tpot_ms),
    tile("Load", number(in_flight), "in flight", note(`${number(waiting)} waiting in the router`)),
    tile("Output", number(last.output_tokens_per_s), "tokens/s", input),
    tile("Cache hits", percent(last.cache_hit_rate), last.cache_hit_rate != null && "of input", hits),
  );
}

function chart(history) {
  const most = Math.max(...history.map((results) => sum(Object.values(results))));
  const columns = history.map((results) => {
    const counts = OUTCOMES.map(([, tone, names]) => [tone, countOf(results, names)]);
    return element("div", "", ...counts.map(([tone, count]) => count && bar(tone, "height", count / most)));
  });
  const totals = OUTCOMES.map(([label, tone, names]) => [
    tone,
    `${number(sum(history.map((results) => countOf(results, names))))} ${label}`,
  ]);
  return element(
    "section",
    "card",
    element("div", "heading", element("h2", "", "Requests against their targets"), legend(totals)),
    element("div", "chart", ...columns),
    element("div", "heading", note("5 minutes ago"), note("now")),
  );
}

function workerRow(worker) {
  const used = worker.pages_in_use / (worker.pages || 1);
  const tone = worker.problem ? "bad" : "warn";
  const state = worker.state !== "ready" && element("span", `pill ${tone}`, worker.state);
  const load = note(`${worker.running} running · ${worker.waiting} waiting`);
  const meter = element("div", "meter", bar(used > 0.9 ? "warn" : "device", "width", used));
  return element(
    "div",
    "worker",
    element("div", "heading", element("b", "", worker.id, state), load),
    element("div", "pages", meter, note(`${Math.round(used * 100)}% of KV`)),
    worker.problem && note(worker.problem),
  );
}

function pool(title, workers) {
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const count = note(workers.length ? `${ready} of ${workers.length} ready` : "no workers");
  const heading = element("div", "heading", element("h2", "", title), count);
  return element("section", "card", heading, ...workers.map(workerRow));
}

/** What has not changed is left alone, so that it can be selected, and is not read aloud again. */
function update(id, ...children) {
  const [old, fresh] = [byId(id).childNodes, element("div", "", ...children).childNodes];
  if (old.length !== fresh.length) return byId(id).replaceChildren(...fresh);
  [...fresh].forEach((node, at) => node.isEqualNode(old[at]) || old[at].replaceWith(node));
}

function showState(text, tone, ...alerts) {
  byId("state").className = `pill ${tone}`;
  update("state", text);
  update("alerts", ...alerts.map((alert) => alert && element("div", "alert warn", alert)));
}

function draw(status) {
  const { unready_reason: reason, config_problem: problem, workers } = status;
  const edit = problem && `The config's edit is ignored, and the last good config stays in force:\n${problem}`;
  const inRole = (role) => workers.filter((worker) => worker.role === role);
  const pools = [pool("Prefill pool", inRole("prefill")), pool("Decode pool", inRole("decode"))];
  showState(reason ? "Not ready" : "Ready", reason ? "warn" : "good", reason, edit);
  update("model", status.model);
  update("figures", tiles(status), chart(status.history), element("div", "pools", ...pools));
}

async function askForKey(refusal) {
  showState("Locked", "idle");
  update("model");
  update("figures");
  update("admin-refusal", sessionStorage.getItem("admin") ? `Refused. ${refusal}` : "It stays in this tab, until you close it.");
  const form = byId("admin-form");
  form.hidden = false;
  await new Promise((submitted) => {
    form.onsubmit = (event) => submitted(event.preventDefault());
  });
  keepKey("admin", byId("admin-key").value);
  form.reset();
  form.hidden = true;
}

async function watch() {
  for (;;) {
    try {
      const response = await call("admin", "admin/status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (response.status === 401) {
        await askForKey(await errorOf(response));
        continue;
      }
      if (!response.ok) throw new Error(await errorOf(response));
      draw(await response.json());
      byId("figures").className = "";
    } catch (error) {
      showState("No contact", "bad", `The router cannot be reached, so the figures are old. ${error.message}`);
      byId("figures").className = "stale";
    }
    await new Promise((woken) => setTimeout(woken, PERIOD_MS));
  }
}

watch();
