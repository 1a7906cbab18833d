const collator = new Intl.Collator("en", { numeric: true });

function sortBy(head) {
  const body = head.closest("table").tBodies[0];
  const isText = head.classList.contains("text");
  const was = head.getAttribute("aria-sort");
  const ascending = was ? was === "descending" : isText;
  for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[head.cellIndex];
    return { row, key: isText ? cell.textContent : Number(cell.dataset.value) };
  });
  const compare = isText ? collator.compare : (a, b) => a - b;
  // Empty cells go last, whichever the direction.
  rows.sort((a, b) => Number.isNaN(a.key) - Number.isNaN(b.key) || (ascending ? 1 : -1) * compare(a.key, b.key));
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentNode));
}
