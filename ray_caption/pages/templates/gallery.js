// Filters and sorts the cards that the page has. It only moves and hides them, and never parses their text as markup.
const controls = document.getElementById("controls");
const sections = [...document.querySelectorAll(".cards")].map(list => ({ list, cards: [...list.children] }));

function confidence(card, fallback) {
  return card.dataset.number ? Number(card.dataset.number) : fallback;
}

const orders = {
  none: () => 0,
  least: (a, b) => confidence(a, 9) - confidence(b, 9),
  most: (a, b) => confidence(b, -99) - confidence(a, -99),
};

function update() {
  const words = controls.elements.words.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const { list, cards } of sections) {
    for (const card of cards) {
      // A word matches at its start, so "man" does not find "woman". Scripts without spaces match anywhere.
      const text = card.dataset.words.toLowerCase();
      card.hidden = !words.every(word => (/^\w+$/.test(word) ? new RegExp("\\b" + word).test(text) : text.includes(word)));
    }
    list.replaceChildren(...[...cards].sort(orders[controls.elements.order.value]));
  }
  const sample = sections[0].cards;
  controls.elements.count.value = `${sample.filter(card => !card.hidden).length} of ${sample.length} in the sample`;
}

controls.addEventListener("input", update);
controls.addEventListener("submit", event => event.preventDefault());
controls.hidden = false;
update();
