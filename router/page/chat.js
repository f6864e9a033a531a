// The chat box: an ordinary client of /v1/chat/completions.

const MAX_TOKENS = 2048;

let conversation = [];
let running = null; // the AbortController of the reply being written

/** The chunks of a server-sent stream. It throws unless the stream ends as it should. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (!event.startsWith("data: ")) continue; // a keep-alive
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The reply was cut short.");
}

/** Gives each delta of the reply to `write`, and returns a line about how it was served. */
async function ask(messages, signal, write) {
  const options = { stream: true, stream_options: { include_usage: true }, temperature: 0.7 };
  const body = JSON.stringify({ messages, max_tokens: MAX_TOKENS, ...options });
  const startMs = performance.now();
  const response = await call("api", "v1/chat/completions", { method: "POST", body, signal });
  const firstMs = performance.now(); // the headers come with the first token, unless that is very late
  byId("api-key").hidden = response.status !== 401;
  if (response.status === 401) throw new Error("Enter one of the config's API keys below.");
  if (!response.ok) throw new Error(await errorOf(response));
  let usage, finish;
  for await (const chunk of chunksOf(response)) {
    usage = chunk.usage;
    finish ??= chunk.choices[0]?.finish_reason;
    write(chunk.choices[0]?.delta ?? {});
  }
  const workers = new Set(["prefill", "decode"].map((role) => response.headers.get(`x-ekiden-${role}-worker`)));
  const rate = ((usage.completion_tokens - 1) * 1000) / Math.max(1, performance.now() - firstMs);
  const facts = [
    [...workers].filter(Boolean).join(" → "),
    `first token in ${number(firstMs - startMs)} ms`,
    `${number(rate)} tokens/s`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    finish === "length" && "stopped at the length limit",
  ];
  return facts.filter(Boolean).join(" · ");
}

/** The log follows its end, unless the reader has scrolled away. */
function following(change) {
  const log = byId("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change(log);
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function send(content) {
  const [turns, question] = [conversation, { role: "user", content }];
  const [thought, text, footer] = [element("div", "thought"), element("div", "text"), element("div", "note", "…")];
  const answer = element("div", "assistant", thought, text, footer);
  following((log) => log.append(element("div", "user text", content), answer));
  const write = (delta) =>
    following(() => {
      if (delta.reasoning) thought.append(delta.reasoning);
      if (delta.content) text.append(delta.content);
    });
  running = new AbortController();
  byId("send").textContent = "Stop";
  let ending = "Stopped.";
  try {
    ending = await ask([...turns, question], running.signal, write);
  } catch (error) {
    if (!running.signal.aborted) {
      ending = error.message;
      footer.classList.add("bad");
      if (!text.textContent) byId("prompt").value ||= content; // ready to be sent again
    }
  }
  following(() => (footer.textContent = ending));
  if (text.textContent) turns.push(question, { role: "assistant", content: text.textContent });
  running = null;
  byId("send").textContent = "Send";
}

byId("chat-form").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("prompt").value;
  if (running) return running.abort();
  if (!content.trim()) return;
  byId("prompt").value = "";
  send(content);
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("chat-form").requestSubmit();
};

byId("clear").onclick = () => {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
};

byId("api-key").oninput = (event) => keepKey("api", event.target.value);

call("api", "v1/models").then(
  (response) => (byId("api-key").hidden = response.status !== 401),
  () => {}, // the header says that there is no contact
);
