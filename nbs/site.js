// What the pages need and Quarto does not do. Without this script they can still be read.
(() => {
  const main = document.querySelector("main");
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

  // A link to a definition lands on its line, and not at the top of its cell.
  for (const anchor of main.querySelectorAll(".exported [data-line]")) {
    anchor.closest(".exported").querySelector("code").children[anchor.dataset.line - 1]?.prepend(anchor);
  }

  // Tables

  const NUMBER = /[+−-]?\d[\d,.]*%?(?:[–-]\d[\d,.]*%?)+|[+−-]\d[\d,.]*%?/g; // Those that a browser might break
  const text = (cell) => cell.textContent.trim();
  const isFigure = (cell) => /^[\d\s.,%±+−–→<>×/()[\]-]*$/.test(text(cell).replace(/ to |(?<=\d) ?[a-zA-Z]{1,3}\b/g, ""));
  const longest = (cells) => Math.max(0, ...cells.map((cell) => text(cell).length));

  // The cells of each column, less those that span several.
  function columnsOf(table) {
    const columns = [];
    const freeFrom = [];
    [...table.rows].forEach((row, down) => {
      let across = 0;
      for (const cell of row.cells) {
        while (freeFrom[across] > down) across++;
        if (cell.colSpan === 1) (columns[across] ??= []).push(cell);
        for (let span = 0; span < cell.colSpan; span++) freeFrom[across++] = down + cell.rowSpan;
      }
    });
    const inBody = (cell) => !cell.closest("thead") && cell.parentElement.querySelector("td");
    return columns.filter(Boolean).map((cells) => ({ cells, body: cells.filter(inBody) }));
  }

  // Of the first few columns of names, the one that best tells the rows apart. Reports choose theirs in the same way.
  function keyOf(columns) {
    const isCounter = ({ cells, body }) => !text(cells[0]) && body.every(isFigure); // pandas' row numbers
    const [first, ...others] = columns.length > 1 && isCounter(columns[0]) ? columns.slice(1) : columns;
    const variety = ({ body }) => new Set(body.map(text)).size;
    let key = first;
    for (const column of others.slice(0, 3)) {
      if (column.body.every(isFigure) || longest(column.body) > 40) break;
      if (variety(column) > variety(key)) key = column;
    }
    return key;
  }

  function textNodes(cell) {
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) nodes.push(walker.currentNode);
    return nodes.filter((each) => !each.parentElement.closest("math"));
  }

  // A browser sees no place to break `a+b` or `a_b`, so in a narrow column it would cut a word.
  function markJoints(cell) {
    for (const node of textNodes(cell)) {
      for (const found of [...node.data.matchAll(/[a-z][+_/.](?=[a-z])/gi)].reverse()) {
        node.splitText(found.index + 2).before(make("wbr"));
      }
    }
  }

  function keepNumbersWhole(cell) {
    for (const node of textNodes(cell)) {
      for (const found of [...node.data.matchAll(NUMBER)].reverse()) {
        const range = new Range();
        range.setStart(node, found.index);
        range.setEnd(node, found.index + found[0].length);
        range.surroundContents(make("span", { className: "whole" }));
      }
    }
  }

  for (const table of main.querySelectorAll("table")) {
    const columns = columnsOf(table);
    if (!columns.length) continue;
    const key = columns.find(({ cells }) => cells[0].matches(".key")) ?? keyOf(columns);
    for (const cell of key.cells) cell.classList.add("key", ...(longest(key.body) > 14 ? ["long"] : []));
    key.body.filter((cell) => cell.matches(".long")).forEach(markJoints);
    for (const { body } of columns) {
      const hasSentences = longest(body.filter((cell) => !isFigure(cell))) > 24;
      for (const cell of body) {
        cell.classList.add(hasSentences ? "sentence" : "whole");
        if (isFigure(cell)) cell.classList.add("digits");
        else keepNumbersWhole(cell);
      }
    }

    let frame = table.closest(".scroll"); // A report brings its own
    if (!frame) {
      table.before((frame = make("div", { className: "scroll" })));
      frame.append(table);
    }
    const hint = make("div", { className: "scroll-hint", textContent: "Scroll sideways for more columns →" });
    frame.before(hint);
    const observer = new ResizeObserver(() => {
      hint.hidden = frame.scrollWidth <= frame.clientWidth + 1;
      frame.tabIndex = hint.hidden ? -1 : 0;
    });
    observer.observe(frame);
    observer.observe(table);
  }

  // Diagrams

  // A phone has height to spare and no width. Mermaid reads these once the page has loaded.
  if (main.clientWidth < 700) {
    const narrow = '%%{init: {"flowchart": {"nodeSpacing": 16, "rankSpacing": 28, "wrappingWidth": 110, "padding": 8}}}%%';
    for (const diagram of main.querySelectorAll("pre.mermaid-js")) {
      diagram.textContent = diagram.textContent.replace("flowchart LR", `${narrow}\nflowchart TB`);
    }
  }

  // Figures

  function enlarge(image) {
    const dialog = make("dialog", { className: "enlarged", onclick: () => dialog.close() });
    dialog.addEventListener("close", () => dialog.remove());
    dialog.append(make("button", { textContent: "Close" }), make("img", { src: image.src, alt: image.alt }));
    document.body.append(dialog);
    dialog.showModal();
  }

  for (const image of main.querySelectorAll("img")) {
    if (image.closest("a, label")) continue; // A report's figure is in a label, and enlarges itself
    const button = make("button", { className: "enlarge", onclick: () => enlarge(image) });
    image.before(button);
    button.append(image, make("span", { textContent: "Enlarge" }));
  }
})();
