// Saves a map as a picture or as numbers. The picture is drawn here, so that every map has one at no cost in size.
const COLUMNS = "arm,length,turn,depth,value,low,high,trials";

function save(name, address) {
  Object.assign(document.createElement("a"), { download: name, href: address }).click();
}

function numbersOf(map) {
  const rows = [...map.querySelectorAll("[data-numbers]")].map((button) => button.dataset.numbers);
  return `${[COLUMNS, ...rows.filter(Boolean)].join("\n")}\n`;
}

function pictureOf(map) {
  const [WIDE, HIGH, LEFT, TOP, GAP] = [150, 84, 170, 190, 4];
  const rows = [...map.querySelectorAll(".baseline, .swept")], headings = [...map.querySelectorAll("th[scope=col]")];
  const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
  canvas.width = Math.max(LEFT + WIDE * headings.length + 30, 1000);
  canvas.height = TOP + HIGH * rows.length + 70;
  const write = (text, x, y, font, align = "center", colour = "#1b1f24", room = WIDE - 12) => {
    Object.assign(pen, { font: `${font} system-ui, sans-serif`, textAlign: align, fillStyle: colour });
    pen.fillText(text, x, y, room);
  };
  const paint = (colour, ...box) => Object.assign(pen, { fillStyle: colour }).fillRect(...box);
  const line = (text, y, font) => write(text, 20, y, font, "left", "#1b1f24", canvas.width - 40);
  paint("#fff", 0, 0, canvas.width, canvas.height);
  line(map.querySelector("figcaption").textContent, 44, "bold 32px");
  line(map.dataset.name, 82, "22px");
  write(map.querySelector("th[colspan]")?.textContent ?? "", LEFT, 136, "22px", "left", "#59636e", 800);
  write(map.querySelector(".side").textContent, LEFT - 14, 174, "22px", "right", "#59636e");
  headings.forEach((heading, x) => write(heading.textContent, LEFT + WIDE * (x + 0.5), 174, "22px"));
  rows.forEach((row, y) => {
    const top = TOP + HIGH * y;
    write(row.cells[0].textContent, LEFT - 14, top + 48, "22px", "right");
    row.querySelectorAll("button").forEach((button, x) => {
      const left = LEFT + WIDE * x, width = WIDE * button.parentNode.colSpan - GAP, ink = getComputedStyle(button).color;
      paint(button.style.background || "#eceff2", left, top, width, HIGH - GAP);
      write(button.firstChild.textContent, left + width / 2, top + 40, "bold 28px", "center", ink);
      write(button.lastChild.textContent, left + width / 2, top + 66, "18px", "center", ink);
      if (button.matches(".cliff-depth")) paint("#e5202e", left - 6, top, 8, HIGH - GAP);
      if (button.matches(".cliff-length, .cliff-turn")) paint("#e5202e", left, top - 6, width, 8);
    });
  });
  const cliffs = map.querySelector(".cliff-depth, .cliff-length, .cliff-turn") ? " A red line is a sharp change." : "";
  line(`n is the number of trials.${cliffs}`, canvas.height - 26, "20px");
  return canvas.toDataURL("image/png");
}

addEventListener("click", (event) => {
  const kind = event.target.dataset.save, figure = event.target.closest("figure");
  if (kind === "png") save(`${figure.dataset.file}.png`, pictureOf(figure));
  else if (kind === "csv") save(`${figure.dataset.file}.csv`, `data:text/csv,${encodeURIComponent(numbersOf(figure))}`);
  else if (kind) save(kind, figure.querySelector("img").src);
});
