// Labelling a random sample, in its order. No score is shown, since that would sway the labels.

const { sample } = DATA;
let place = 0;
let unsaved = false;

function firstUnlabelled() {
  const found = sample.findIndex(({ wrong }) => wrong === null);
  return found < 0 ? sample.length : found;
}

function showAnswer() {
  const labelled = sample.filter(({ wrong }) => wrong !== null).length;
  const tally = `${count(labelled)} of ${count(sample.length)} have a label${unsaved ? ", not yet saved" : ""}.`;
  const { texts, wrong } = sample[place] ?? { texts: ["", ""], wrong: null };
  const earlier = wrong === null ? "" : `, marked ${wrong ? "wrong" : "right"}`;
  const which = place < sample.length ? `Answer ${count(place + 1)}${earlier}.` : "That is all.";
  byId("tally").textContent = tally;
  byId("progress").textContent = `${which} ${tally}`;
  [byId("prompt").textContent, byId("response").textContent] = texts;
  byId("prompt").scrollTop = byId("prompt").scrollHeight; // the question is at its end
  byId("response").scrollTop = 0;
}

function mark(wrong) {
  if (place === sample.length) return;
  sample[place++].wrong = wrong;
  unsaved = true;
}

// Those with no label are saved too, so that labelling can go on from the file.
function save() {
  const line = ({ record, wrong }) => (wrong === null ? record : `{"wrong": ${wrong}, ${record.slice(1)}`);
  const href = URL.createObjectURL(new Blob(sample.map((answer) => `${line(answer)}\n`)));
  html("a", { href, download: "labels.jsonl" }).click();
  unsaved = false;
}

const ACTIONS = {
  right: () => mark(false),
  wrong: () => mark(true),
  back: () => (place = Math.max(0, place - 1)),
  save,
};
for (const [name, act] of Object.entries(ACTIONS)) {
  byId(name).onclick = () => {
    act();
    showAnswer();
  };
}
addEventListener("keydown", (event) => {
  const name = Object.keys(ACTIONS).find((name) => name[0] === event.key.toLowerCase());
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.repeat);
  if (name && isPlain && byId("labeller").open) byId(name).click();
});
byId("label").onclick = () => {
  place = firstUnlabelled();
  byId("labeller").showModal();
  showAnswer();
};
byId("close").onclick = () => byId("labeller").close();
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
byId("labelling").hidden = !sample.length;
showAnswer();
