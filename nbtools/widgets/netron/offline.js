// Drives the viewers of an offline file from screens and cards that Python made in advance.
import { Viewer, unpack } from "./viewer.js";

const embedded = (element) => unpack(Uint8Array.from(atob(element.textContent), (letter) => letter.charCodeAt(0)));

function play(host, netron, { start, screens, cards, html }) {
  const visited = [start];
  const isIncluded = (link) => link.to in screens;
  const show = () => viewer.show({ ...screens[visited.at(-1)], searchable: false, back: visited.length > 1 });
  const viewer = new Viewer(host, netron, (action) => {
    viewer.showError("");
    if ("select" in action) {
      const card = cards[action.at].find(({ pane, box }) => pane === action.pane && box === action.select);
      viewer.showCard(card && { ...card, html: html[card.html], links: card.links.filter(isIncluded) });
    } else if (action.back) {
      visited.pop();
      show();
    } else if (action.go in screens) {
      if (action.go !== visited.at(-1)) visited.push(action.go);
      show();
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
