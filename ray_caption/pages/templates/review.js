// The review page. Every caption and name goes in through textContent, and each key clicks the button that shows it.
const $ = (selector, within = document) => within.querySelector(selector);
const token = new URLSearchParams(location.search).get("token");
const QUEUES = {
  sample: { hint: "Is the model's caption right?", actions: ["right", "wrong", "skip", "edit", "undo", "back"] },
  doubtful: { hint: "Right or Edit makes the caption yours, and it then passes any cut.", actions: ["right", "wrong", "skip", "edit", "undo", "back"] },
  compare: { hint: "Which caption is better?", actions: ["first", "second", "tie", "skip", "back"] },
};
let view, done = [], busy = false, reports = 0;

const address = (path, fields) => `${path}?${new URLSearchParams({ token, ...fields })}`;

async function ask(path, fields = {}) {
  const lost = () => { throw new Error("The server does not answer, so that was not done. Start the review again, and open its new address."); };
  const reply = await fetch(address(path), { method: "POST", body: JSON.stringify(fields) }).catch(lost);
  const answer = await reply.json().catch(lost);
  if (!reply.ok) throw Object.assign(new Error(answer.error), { card: answer.card, isOutOfDate: reply.status === 409 });
  return answer;
}

const tell = (error) => Object.assign($("#problem"), { textContent: error.message, hidden: false });

// One step at a time, so that a key cannot judge a card that is not on the screen yet.
async function step(work) {
  if (busy) return;
  busy = document.body.ariaBusy = true;
  try {
    await work();
    $("#problem").hidden = true;
  } catch (error) {
    tell(error);
  }
  busy = document.body.ariaBusy = false;
}

const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);
const buttonOf = (action, within) => $(`[data-action="${action}"]`, within);

function figureOf(card) {
  const figure = fromTemplate("#card"), image = $("img", figure);
  image.onerror = () => { image.hidden = true; $(".gone", figure).hidden = false; };
  Object.assign(image, { alt: card.name, src: address("photo", { uri: card.uri }) });
  $("form", figure).onsubmit = (event) => { event.preventDefault(); step(() => save(figure)); };
  fill(figure, card);
  return figure;
}

function fill(figure, card) {
  figure.card = card;
  // The sample is of the model's captions, so a correction there stands second.
  const [main, label, other] = view === "sample"
    ? [card.model_caption, "Corrected to", card.caption] : [card.caption, "The model wrote", card.model_caption];
  $(".caption", figure).textContent = main ?? "";
  $(".other", figure).textContent = card.is_corrected && other ? `${label}: ${other}` : "";
  $("mark", figure).hidden = !card.photo_changed;
  // A confidence would sway the judge.
  const confidence = view === "doubtful" && card.confidence !== null ? `, confidence ${card.confidence.toFixed(2)}` : "";
  Object.assign($("small", figure), { textContent: card.name + confidence, title: card.uri });
  card.captions?.forEach((text, place) => { figure.querySelectorAll(".choices span")[place].textContent = text; });
  const offered = QUEUES[view]?.actions ?? ["edit", "undo"];
  for (const button of figure.querySelectorAll(".own button, .choices button")) button.hidden = !offered.includes(button.dataset.action);
  buttonOf("undo", figure).hidden ||= !card.is_corrected;
  buttonOf("back", figure).hidden ||= !done.length;
}

function stage(card) {
  const figure = card ? figureOf(card) : fromTemplate("#end");
  buttonOf("back", figure).hidden = !done.length;
  $("#stage").replaceChildren(figure);
  figure.focus({ preventScroll: true });
}

async function showNext() {
  const { card, left } = await ask("next", { queue: view });
  $("#status").textContent = `${QUEUES[view].hint} ${left.toLocaleString("en")} left.`;
  stage(card);
  showReport().catch(tell);
}

async function showReport() {
  if (!$("#wanted").reportValidity()) return;
  const number = ++reports, report = await ask("report", { wanted: $("#wanted").value / 100 });
  if (number !== reports) return;
  for (const id of ["overall", "cuts", "comparison"]) $(`#${id}`).replaceChildren(...report[id].map((line) => element("p", line)));
  $("#bands").replaceChildren(...report.bands.map((cells) => {
    const row = document.createElement("tr");
    row.append(...cells.map((text, place) => element(place ? "td" : "th", text)));
    return row;
  }));
}

function showCards(cards, status) {
  $("#cards").replaceChildren(...cards.map(figureOf));
  $("#status").textContent = status + (cards.length ? " The arrow keys move between them." : "");
  $("#cards figure")?.focus();
}

async function open(name) {
  [view, done] = [name, []];
  history.replaceState(null, "", `#${name}`);
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.dataset.action === name;
  const isQueue = name in QUEUES;
  const shown = { queue: isQueue, cards: !isQueue, query: name === "search", errors: name === "sample", score: name === "compare" };
  for (const [id, isShown] of Object.entries(shown)) $(`#${id}`).hidden = !isShown;
  $("#stage").replaceChildren();
  showCards([], "");
  if (isQueue) return showNext();
  if (name === "search") return $("#query input").focus();
  const { cards, total } = await ask("corrected");
  showCards(cards, `${total.toLocaleString("en")} corrected${total > cards.length ? `, of which ${cards.length} are shown` : ""}.`);
}

// If the caption has changed elsewhere, the card shows the new one, and what was typed stays.
async function change(figure, path, fields) {
  try {
    return await ask(path, { uri: figure.card.uri, ...fields });
  } catch (error) {
    if (error.card) fill(figure, error.card);
    else if (error.isOutOfDate && view in QUEUES) await showNext();
    throw error;
  }
}

const correct = async (figure, caption) => fill(figure, await change(figure, "correct", { seen: figure.card.caption, caption }));

function advance(figure) {
  done.push(figure.card);
  return showNext();
}

async function judge(figure, verdict) {
  const { caption, model_caption, captions, is_corrected } = figure.card;
  if (view === "compare") await change(figure, "prefer", { captions, choice: verdict });
  else if (view === "doubtful" && verdict === "right") await correct(figure, caption);
  else {
    // After Back, this takes back a Right, but never a caption that was typed.
    if (view === "doubtful" && is_corrected && caption === model_caption) await correct(figure, null);
    await change(figure, "judge", { caption: model_caption, verdict, is_sampled: view === "sample" });
  }
  await advance(figure);
}

function setEditing(figure, isEditing) {
  const text = $("textarea", figure);
  $("form", figure).hidden = !isEditing;
  $(".own", figure).hidden = isEditing;
  text.value = figure.card.caption ?? "";
  (isEditing ? text : figure).focus();
}

async function save(figure) {
  await correct(figure, $("textarea", figure).value);
  setEditing(figure, false);
  if (view === "doubtful") await advance(figure);
}

const ACTIONS = {
  edit: (figure) => setEditing(figure, true),
  cancel: (figure) => setEditing(figure, false),
  undo: async (figure) => { await correct(figure, null); figure.focus(); },
  back: () => stage(done.pop()),
};

document.addEventListener("click", ({ target }) => {
  const action = target.closest("[data-action]")?.dataset.action, figure = target.closest("figure");
  if (action) step(() => (figure ? (ACTIONS[action] ?? judge)(figure, action) : open(action)));
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event, figure = target.closest("figure") ?? $("#stage figure");
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const move = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[key];
  if (target.matches("textarea")) {
    if (key === "Escape") buttonOf("cancel", figure).click();
    else if (key === "Enter" && !event.shiftKey) target.form.requestSubmit();
    else return;
  } else if (target.matches("input")) {
    if (key !== "Escape") return;
    (figure ?? $("nav [aria-current=true]")).focus();
  } else if (move && figure) {
    figure[move]?.focus();
  } else {
    const buttons = [...document.querySelectorAll("nav button"), ...(figure?.querySelectorAll("[data-action]") ?? [])];
    const button = buttons.find((each) => each.ariaKeyShortcuts.toLowerCase() === key.toLowerCase() && each.offsetParent);
    if (!button) return;
    if (!event.repeat) button.click();
  }
  event.preventDefault();
});

$("#query").onsubmit = (event) => {
  event.preventDefault();
  step(async () => {
    $("#status").textContent = "Searching…";
    const { cards } = await ask("search", { text: $("#query input").value });
    showCards(cards, cards.length ? `The best ${cards.length}.` : "Nothing was found.");
  });
};
$("#wanted").onchange = () => showReport().catch(tell);

const tabs = [...document.querySelectorAll("nav button")].map((button) => button.dataset.action);
step(() => open(tabs.find((name) => `#${name}` === location.hash) ?? (tabs.includes("compare") ? "compare" : "sample")));
