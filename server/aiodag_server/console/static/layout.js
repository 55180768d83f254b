// Places a graph's nodes in rows from the top down, and routes its arrows between them.

const SIZES = {
  call: { width: 280, height: 88 },
  input: { width: 220, height: 28 },
  output: { width: 120, height: 28 },
};
const ROW_GAP = 44;
const COLUMN_GAP = 20;
/** An arrow that skips rows passes each in a lane, which all arrows from its source share. A lane yields to nodes. */
const LANE = { width: 8, weight: 1e-4 };

const mean = (values) => values.reduce((total, each) => total + each, 0) / values.length;

/** Gives `boxes` by node name, with `x` at their middle, and for each arrow the boxes on its way. */
export function layOut(nodes, arrows) {
  const rows = [];
  const boxes = new Map();
  const add = (box) => ((rows[box.row] ??= []).push(box), box);

  for (const { name, kind } of nodes) {
    const above = arrows.filter((arrow) => arrow.target === name).map((arrow) => boxes.get(arrow.source).row);
    const row = kind === "call" ? 1 + Math.max(0, ...above) : rows.length;
    boxes.set(name, add({ ...SIZES[kind], weight: 1, row, parents: [], lanes: [] }));
  }

  const ways = arrows.map((arrow) => {
    const [source, target] = [boxes.get(arrow.source), boxes.get(arrow.target)];
    const way = [source];
    for (let row = source.row + 1; row < target.row; row++) {
      way.push((source.lanes[row] ??= add({ ...LANE, row, parents: [way.at(-1)] })));
    }
    target.parents.push(way.at(-1));
    return [...way, target];
  });

  let top = 0;
  for (const row of rows) {
    const height = Math.max(...row.map((box) => box.height ?? 0));
    for (const box of row) Object.assign(box, { top, height, x: wantedX(box) });
    spread(row);
    top += height + ROW_GAP;
  }

  const all = rows.flat();
  const left = Math.min(...all.map((box) => box.x - box.width / 2));
  for (const box of all) box.x = Math.round(box.x - left);
  return { boxes, ways, width: Math.max(...all.map((box) => box.x + box.width / 2)), height: top - ROW_GAP };
}

function wantedX({ parents }) {
  const nodes = parents.filter((parent) => parent.weight === 1);
  return parents.length ? mean((nodes.length ? nodes : parents).map((parent) => parent.x)) : 0;
}

/** Moves boxes apart as little as it can: those that overlap join into a run, which centres on their wishes. */
function spread(row) {
  const runs = [];
  for (const box of row.sort((a, b) => a.x - b.x)) {
    let run = runOf([box]);
    while (runs.length && runs.at(-1).right > run.left) run = runOf([...runs.pop().boxes, ...run.boxes]);
    runs.push(run);
  }
  for (const { boxes, offsets, left } of runs) boxes.forEach((box, at) => (box.x = left + offsets[at]));
}

function runOf(boxes) {
  let width = 0;
  const offsets = boxes.map((box) => (width += box.width + COLUMN_GAP) - (box.width + COLUMN_GAP) / 2);
  const left = mean(boxes.map((box, at) => (box.x - offsets[at]) * box.weight)) / mean(boxes.map((box) => box.weight));
  return { boxes, offsets, left, right: left + width };
}
