// Saves a map as a picture or as numbers. The picture is drawn here, so that every map has one at no cost in size.
const COLUMNS = "arm,length,turn,depth,value,low,high,trials";

function save(name, address) {
  Object.assign(document.createElement("a"), { download: name, href: address }).click();
}

function mapAsCsv(map) {
  const rows = [...map.querySelectorAll("[data-numbers]")].map((button) => button.dataset.numbers);
  return `${[COLUMNS, ...rows.filter(Boolean)].join("\n")}\n`;
}

function mapAsPng(map) {
  // These are pixels: the size of a cell, the margins that hold the headings, and the gap between cells.
  const CELL_WIDTH = 150, CELL_HEIGHT = 84, LEFT = 170, TOP = 190, GAP = 4;
  const rows = [...map.querySelectorAll(".baseline, .swept")], headings = [...map.querySelectorAll("th[scope=col]")];
  const canvas = document.createElement("canvas"), context = canvas.getContext("2d");
  canvas.width = Math.max(LEFT + CELL_WIDTH * headings.length + 30, 1000);
  canvas.height = TOP + CELL_HEIGHT * rows.length + 70;
  const write = (text, x, y, font, align = "center", colour = "#1b1f24", maxWidth = CELL_WIDTH - 12) => {
    Object.assign(context, { font: `${font} system-ui, sans-serif`, textAlign: align, fillStyle: colour });
    context.fillText(text, x, y, maxWidth);
  };
  const paint = (colour, ...box) => Object.assign(context, { fillStyle: colour }).fillRect(...box);
  const line = (text, y, font) => write(text, 20, y, font, "left", "#1b1f24", canvas.width - 40);
  paint("#fff", 0, 0, canvas.width, canvas.height);
  line(map.querySelector("figcaption").textContent, 44, "bold 32px");
  line(map.dataset.name, 82, "22px");
  write(map.querySelector("th[colspan]")?.textContent ?? "", LEFT, 136, "22px", "left", "#59636e", 800);
  write(map.querySelector(".side").textContent, LEFT - 14, 174, "22px", "right", "#59636e");
  headings.forEach((heading, x) => write(heading.textContent, LEFT + CELL_WIDTH * (x + 0.5), 174, "22px"));
  rows.forEach((row, y) => {
    const top = TOP + CELL_HEIGHT * y;
    write(row.cells[0].textContent, LEFT - 14, top + 48, "22px", "right");
    row.querySelectorAll("button").forEach((button, x) => {
      const left = LEFT + CELL_WIDTH * x, width = CELL_WIDTH * button.parentNode.colSpan - GAP, textColour = getComputedStyle(button).color;
      paint(button.style.background || "#eceff2", left, top, width, CELL_HEIGHT - GAP);
      write(button.firstChild.textContent, left + width / 2, top + 40, "bold 28px", "center", textColour);
      write(button.lastChild.textContent, left + width / 2, top + 66, "18px", "center", textColour);
      if (button.matches(".cliff-depth")) paint("#e5202e", left - 6, top, 8, CELL_HEIGHT - GAP);
      if (button.matches(".cliff-length, .cliff-turn")) paint("#e5202e", left, top - 6, width, 8);
    });
  });
  const cliffs = map.querySelector(".cliff-depth, .cliff-length, .cliff-turn") ? " A red line is a sharp change." : "";
  line(`n is the number of trials.${cliffs}`, canvas.height - 26, "20px");
  return canvas.toDataURL("image/png");
}

addEventListener("click", (event) => {
  const kind = event.target.dataset.save, figure = event.target.closest("figure");
  if (kind === "png") save(`${figure.dataset.file}.png`, mapAsPng(figure));
  else if (kind === "csv") save(`${figure.dataset.file}.csv`, `data:text/csv,${encodeURIComponent(mapAsCsv(figure))}`);
  else if (kind) save(kind, figure.querySelector("img").src);
});
