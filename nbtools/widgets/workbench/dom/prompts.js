// The keys of the Try tab: Enter sends a chat message, and the arrows pick a token of a comparison.
import { ARROWS } from "../../keys.js";

export function listenForPromptKeys(root) {
  root.addEventListener("keydown", (event) => {
    if (!event.target.matches("textarea[name=message]") || event.key !== "Enter") return;
    if (event.shiftKey || event.isComposing) return;
    event.preventDefault();
    root.querySelector('[data-key="Send"]').click();
  });
  // keys.js has moved the focus by now. A key that is held down asks Python only once.
  root.addEventListener("keyup", ({ target, key }) => {
    if (target.matches(".nbw-token") && (key in ARROWS || key === "Home" || key === "End")) target.click();
  });
}
