// Drives the viewers of an offline file from screens and cards that Python made in advance.
import { Viewer, unpack } from "./viewer.js";

const embedded = (element) => unpack(Uint8Array.from(atob(element.textContent), (letter) => letter.charCodeAt(0)));

// Where Previous or Next leads if its repeat is not in the file. The first repeat of every entry is.
function skipToEntry({ address, entries, instances }, missing) {
  const current = entries.findIndex((entry) => entry.current);
  if (missing === instances.at(-1).to) return entries[(current + 1) % entries.length].to;
  return entries.at(entries[current]?.to === address ? current - 1 : current).to;
}

function play(host, netron, { start, screens, cards, html, choices, missing, overlays, shadings, picked, modules }) {
  const visited = [start];
  const isIncluded = (link) => link.to in screens;
  const showOverlay = () => {
    const overlay = picked && { ...overlays[picked], ...shadings[picked][visited.at(-1)] };
    viewer.showTools({ overlays: choices, picked, overlay });
  };
  const show = () => {
    viewer.showCard(null);
    viewer.show({ ...screens[visited.at(-1)], back: visited.length > 1 });
    showOverlay();
  };
  const viewer = new Viewer(host, netron, (action) => {
    const address = action.go ?? new Map(modules).get(action.reveal);
    viewer.showError("");
    if ("select" in action || "edge" in action) {
      const isClicked = (card) => ("edge" in action ? card.outputs : card.boxes).includes(action.edge ?? action.select);
      const card = cards[action.at].find((one) => one.pane === action.pane && isClicked(one));
      viewer.showCard(card && { ...card, html: html[card.html], links: card.links.filter(isIncluded) });
    } else if ("overlay" in action) {
      if (missing[action.overlay]) viewer.showError(missing[action.overlay]);
      else picked = action.overlay;
      showOverlay();
    } else if (action.back) {
      visited.pop();
      show();
    } else if (address in screens) {
      if (address !== visited.at(-1)) visited.push(address);
      show();
    } else if (screens[visited.at(-1)].instances.some((link) => link.to === address)) {
      visited.push(skipToEntry(screens[visited.at(-1)], address));
      show();
      viewer.showError("Some repeats were left out to keep this file small, and have been skipped.");
    } else {
      viewer.showError("That view was left out to keep this file small. Open the model in a notebook to see it.");
    }
  });
  show();
}

const netron = await embedded(document.getElementById("netron"));
for (const host of document.querySelectorAll(".nbtools-offline")) {
  const recording = await embedded(host.querySelector("script"));
  host.replaceChildren();
  play(host, netron, recording);
}
