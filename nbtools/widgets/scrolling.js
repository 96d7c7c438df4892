// Scrolls `list`, which has to be positioned, no further than it takes to show `item`. Unlike `scrollIntoView`, this
// never moves the notebook.
export function scrollWithin(list, item) {
  const covered = parseFloat(getComputedStyle(list).scrollPaddingTop) || 0; // by a heading that sticks
  const lowest = item.offsetTop + item.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, lowest), item.offsetTop - covered);
}
