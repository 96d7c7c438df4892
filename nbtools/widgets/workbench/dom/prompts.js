// The keys of the Try tab: Enter sends a chat message, and the arrows move among the tokens of a comparison.
import { ARROWS } from "../../keys.js";

export function listenForPromptKeys(root) {
  root.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (target.matches("textarea[name=message]") && key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      root.querySelector('[data-key="Send"]').click();
    } else if (target.matches(".nbw-token")) {
      const tokens = [...target.parentNode.querySelectorAll(".nbw-token")];
      const at = tokens.indexOf(target);
      const next = key in ARROWS ? at + ARROWS[key][0] + ARROWS[key][1] : { Home: 0, End: tokens.length - 1 }[key];
      if (next === undefined) return;
      event.preventDefault();
      tokens[next]?.focus();
      tokens[next]?.click();
    }
  });
}
