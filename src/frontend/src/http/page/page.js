// Text from the server reaches the page only as text nodes. URLs are relative, so that a proxy
// may serve the page under a prefix.

const POLL_MS = 500;
const PATIENCE_MS = 5000;
const HISTORY_MS = 60_000;
// Prompt tokens are counted in lumps, so a rate over one poll would be all spikes.
const RATE_MS = 4000;
const STATES = { a: "active", c: "cached", f: "free" };
const FULL_CONTEXT = "The model's context is full. Clear the chat, shorten the message, or start the server with a larger --ctx-size.";
const CUT_OFF = "The connection closed before the reply ended. Check that the server is running.";

const $ = (selector, root = document) => root.querySelector(selector);
const whole = (number) => Math.round(number).toLocaleString("en");

// Gauges

let samples = [];

/** Returns a function that adds up a metric's series for a model, or those that have one label. */
function parseMetrics(text, model) {
  const isOthers = (labels) =>
    model && /[{,]model="/.test(labels) && !labels.includes(`model=${JSON.stringify(model)}`);
  const series = [...text.matchAll(/^(\w+)(\{.*\})? (\S+)$/gm)].filter(([, , labels]) => !isOthers(labels));
  return (metric, label = "") =>
    series
      .filter(([, name, labels = ""]) => name === `slabserve_${metric}` && labels.includes(label))
      .reduce((sum, [, , , value]) => sum + Number(value), 0);
}

function record(sum) {
  const time = performance.now();
  const totals = { generated: sum("generated_tokens_total"), prompt: sum("prompt_tokens_total") };
  // Counters fall only when the server restarts.
  if (totals.prompt < samples.at(-1)?.totals.prompt) samples = [];
  samples = samples.filter((sample) => time - sample.time <= HISTORY_MS);
  const base = samples.find((sample) => time - sample.time <= RATE_MS) ?? samples.at(-1);
  const rate = (name) => (base ? (1000 * (totals[name] - base.totals[name])) / (time - base.time) : 0);
  samples.push({
    time,
    totals,
    generated: rate("generated"),
    prompt: rate("prompt"),
    running: sum("requests_running"),
    waiting: sum("requests_waiting"),
  });
}

function drawChart(section) {
  const lines = [...section.querySelectorAll("polyline")];
  const peak = Math.max(1, ...lines.flatMap((line) => samples.map((it) => it[line.classList[0]])));
  const decade = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / decade) * decade;
  const latest = samples.at(-1);
  for (const line of lines) {
    const name = line.classList[0];
    const point = (it) => [100 * (1 - (latest.time - it.time) / HISTORY_MS), 100 * (1 - it[name] / top)];
    line.setAttribute("points", samples.map(point).join(" "));
    $(`.${name} b`, section).textContent = whole(latest[name]);
  }
  $(".scale", section).textContent = `0 to ${whole(top)}, last minute`;
}

function drawPool(section, { total, cells }, absence, count) {
  const sampled = cells.length < total ? `, of which ${whole(cells.length)} are shown` : "";
  $("small", section).textContent = total ? `${whole(total)}${sampled}` : absence;
  for (const state of Object.values(STATES)) {
    $(`.${state} b`, section).textContent = whole(count(`state="${state}"`));
  }
  const canvas = $("canvas", section);
  canvas.hidden = $(".legend", section).hidden = !total;
  if (total) drawCells(canvas, cells);
}

function drawCells(canvas, cells) {
  // Whole device pixels keep the gaps even.
  const width = Math.floor(canvas.clientWidth * devicePixelRatio);
  const fitting = Math.sqrt((width * 240 * devicePixelRatio) / cells.length);
  const pitch = Math.max(2, Math.floor(Math.min(fitting, 22 * devicePixelRatio)));
  const side = pitch - Math.ceil(pitch / 12);
  const columns = Math.max(1, Math.floor(width / pitch));
  canvas.width = width;
  canvas.height = Math.ceil(cells.length / columns) * pitch;
  const pen = canvas.getContext("2d");
  for (const [letter, state] of Object.entries(STATES)) {
    pen.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${state}`);
    for (let at = cells.indexOf(letter); at >= 0; at = cells.indexOf(letter, at + 1)) {
      pen.fillRect((at % columns) * pitch, Math.floor(at / columns) * pitch, side, side);
    }
  }
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Shows a row for each tier that is on. */
function drawTiers(sum) {
  const body = $("#tiers tbody");
  body.replaceChildren();
  for (const tier of ["host", "disk"]) {
    const of = (metric) => sum(`cache_tier_${metric}`, `tier="${tier}"`);
    if (!of("limit_bytes")) continue;
    const row = body.insertRow();
    for (const text of [
      tier,
      `${size(of("bytes"))} of ${size(of("limit_bytes"))}`,
      whole(of("hit_tokens_total")),
      size(of("loaded_bytes_total")),
      `${whole((1000 * of("load_seconds_sum")) / Math.max(1, of("load_seconds_count")))} ms`,
      size(of("stored_bytes_total")),
    ]) {
      row.insertCell().textContent = text;
    }
  }
  $("#tiers").hidden = !body.rows.length;
}

function showHealth(text, ready) {
  const health = $("#health");
  // A screen reader repeats a status whenever it is set.
  if (health.textContent === text) return;
  health.textContent = text;
  health.classList.toggle("ready", ready);
  if (ready) showModelsQuietly();
}

async function refresh() {
  const get = (path) => fetch(path, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  const model = pickedModel();
  const query = model ? `?${new URLSearchParams({ model })}` : "";
  const [health, metrics, pool] = await Promise.all(["health", "metrics", `pool${query}`].map(get));
  showHealth(health.ok ? "Ready" : await complaint(health), health.ok);
  $("#gauges").classList.toggle("stale", !metrics.ok);
  if (!metrics.ok || model !== pickedModel()) return;
  const sum = parseMetrics(await metrics.text(), model);
  record(sum);
  document.querySelectorAll(".chart").forEach(drawChart);
  drawTiers(sum);
  if (!pool.ok) return;
  const { blocks, slots } = await pool.json();
  const absence = blocks.total || slots.total ? "this model has none" : "none in memory";
  drawPool($("#blocks"), blocks, absence, (label) => sum("kv_slab_blocks", label));
  drawPool($("#slots"), slots, absence, (label) => sum("state_slots", label));
}

function showStale(health) {
  showHealth(health, false);
  $("#gauges").classList.add("stale");
  // A line or a rate across the gap would show load that was never measured.
  samples = [];
}

/** Ends the wait before the next poll. */
let wake = () => {};

async function poll() {
  for (;;) {
    if (!document.hidden) await refresh().catch(() => showStale("Unreachable"));
    await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
  }
}

// API

class KeyError extends Error {}

async function complaint(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server, or a proxy before it, answered with HTTP ${response.status}`;
}

/** The key lives in its field alone, so closing the page forgets it. */
async function api(path, options = {}) {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("An API key has only ASCII characters. Check it for one that was pasted in.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, then send again.");
  });
  if (response.status === 401) {
    $("#key-field").hidden = false;
    throw new KeyError(key ? "The server does not accept this API key. Check it, or ask for a new one." : "This server needs an API key. Enter yours below.");
  }
  if (!response.ok) throw new Error(await complaint(response));
  return response;
}

let models = [];

const pickedEntry = () => models.find(({ id }) => id === $("#picker").value);

/** The model whose gauges are shown. An adapter has those of its model. */
function pickedModel() {
  const picked = pickedEntry();
  return picked?.parent ?? picked?.id;
}

/** Shows a lone model's name, and a picker for several. */
async function showModels() {
  const names = () => JSON.stringify(models.map(({ id }) => id));
  const listed = await (await api("v1/models")).json();
  const oldNames = names();
  models = listed.data;
  // New options would close a picker that is open.
  if (names() === oldNames) return;
  const picker = $("#picker");
  const picked = picker.value;
  picker.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === picked)));
  picker.hidden = models.length < 2;
  $("#model").textContent = models.length === 1 ? models[0].id : "";
  samples = [];
}

/** Nobody asked for the list, so a failure leaves the old one. */
const showModelsQuietly = () => showModels().catch(() => {});

/** Yields the events of each read together, so that a fast stream costs one layout a read. */
async function* eventBatches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    const data = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim());
    yield data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    if (data.includes("[DONE]")) return;
  }
  throw new Error(CUT_OFF);
}

// Chat

let conversation = [];
let pending = null;

/** Makes a change, and scrolls along unless the reader has scrolled up. */
function following(change) {
  const turns = $("#turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function addTurns(content) {
  const question = document.createElement("article");
  question.className = "user";
  question.appendChild(document.createElement("p")).textContent = content;
  const reply = $("#reply").content.firstElementChild.cloneNode(true);
  $("#turns").append(question, reply);
  $("#turns").scrollTop = $("#turns").scrollHeight;
  return [question, reply];
}

function showFooter(reply, text) {
  const footer = $("footer", reply);
  footer.classList.remove("pending");
  footer.textContent = text;
}

async function streamInto(reply, messages, signal) {
  const model = $("#picker").value || undefined;
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const started = performance.now();
  let ending = "";
  const show = ({ error, choices, usage }) => {
    if (error) throw new Error(error.message);
    if ($(".pending", reply)) showFooter(reply, "");
    const { delta = {}, finish_reason } = choices[0] ?? {};
    if (delta.reasoning_content) {
      $("details", reply).hidden = false;
      $(".reasoning", reply).textContent += delta.reasoning_content;
    }
    if (delta.content) $(".answer", reply).textContent += delta.content;
    if (finish_reason === "length") ending = ", cut off at the limit";
    if (usage) {
      const seconds = ((performance.now() - started) / 1000).toFixed(1);
      showFooter(reply, `${whole(usage.completion_tokens)} tokens in ${seconds} s${ending}`);
      if (ending && usage.total_tokens >= pickedEntry()?.max_model_len) showProblem(FULL_CONTEXT);
    }
  };
  const response = await api("v1/chat/completions", { method: "POST", body, signal });
  for await (const events of eventBatches(response)) following(() => events.forEach(show));
}

/** A button that was pressed, or is about to vanish, hands the focus back for the next message. */
function returnFocus() {
  if (document.activeElement.matches("#send, #stop")) $("#message").focus();
}

function setPending(controller) {
  pending = controller;
  returnFocus();
  // Send keeps its place in the tab order, so that Tab and Enter cannot reach Stop by habit.
  $("#send").ariaDisabled = $("#clear").disabled = $("#turns").ariaBusy = Boolean(pending);
  $("#stop").hidden = !pending;
}

function showProblem(text) {
  $("#problem").textContent = text;
  $("#problem").hidden = !text;
}

function showError(error) {
  const isFull = error.message.includes("prompt is too long");
  showProblem(isFull ? `${FULL_CONTEXT} (${error.message})` : error.message);
}

async function send(content) {
  const messages = [...conversation, { role: "user", content }];
  const [question, reply] = addTurns(content);
  $("#message").value = "";
  showProblem("");
  setPending(new AbortController());
  try {
    await streamInto(reply, messages, pending.signal);
  } catch (error) {
    const stopped = pending.signal.aborted;
    if (!stopped) showError(error);
    if (error instanceof KeyError) $("#key").focus();
    if (!$(".answer", reply).textContent && $("details", reply).hidden) {
      // Nothing came, so the question goes back into its field, before anything typed since.
      question.remove();
      reply.remove();
      $("#message").value = [content, $("#message").value].filter(Boolean).join("\n\n");
      return;
    }
    following(() => showFooter(reply, stopped ? "Stopped" : "Broken off"));
  } finally {
    setPending(null);
  }
  conversation = [...messages, { role: "assistant", content: $(".answer", reply).textContent }];
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  returnFocus();
  const content = $("#message").value.trim();
  if (content && !pending) send(content);
});
$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
});
$("#stop").addEventListener("click", () => pending?.abort());
$("#clear").addEventListener("click", () => {
  conversation = [];
  $("#turns").replaceChildren();
  showProblem("");
  $("#message").focus();
});
$("#key").addEventListener("change", () => {
  showProblem("");
  showModels().catch(showError);
});
$("#picker").addEventListener("change", () => (samples = []));
// A reload may have changed the models.
$("#picker").addEventListener("focus", showModelsQuietly);
// A hidden tab is not polled and its timers are slowed, so what it shows is old when it returns.
document.addEventListener("visibilitychange", () => {
  showStale("Connecting");
  wake();
});

poll();
