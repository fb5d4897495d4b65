// Where the map puts machines. Captions face outwards, so that no link crosses one.

/** @typedef {{x: number, y: number, side: "above" | "below" | "left" | "right", room: number}} Spot */
/** @typedef {{height: number, orb: number, spots: Spot[], isRoomy: boolean, isColumns: boolean}} Layout */

const NARROW = 600;
const MOST_ROOMY = 4;
const MOST_IN_A_RING = 18;
const EDGE = 12;

/**
 * Up to four machines, with room for their devices and shards, and for a label on each link.
 * @param {number} number
 * @param {number} width
 * @returns {Layout}
 */
function roomy(number, width) {
  const isNarrow = width < NARROW;
  const orb = isNarrow ? (number === 1 ? 132 : 76) : number > 2 ? 108 : 148;
  const caption = isNarrow ? 104 : 112;
  const [middle, reach] = [width / 2, isNarrow ? width * 0.3 : Math.min(width * 0.27, 250)];
  const room = number === 1 ? width - 2 * EDGE : Math.min(2 * (middle - reach) - EDGE, 2 * reach - EDGE);
  const common = { orb, isRoomy: true, isColumns: false };
  /** @type {(x: number, y: number, side: Spot["side"]) => Spot} */
  const spot = (x, y, side) => ({ x, y, side, room });
  if (number <= 2) {
    const height = orb + caption + (isNarrow ? 48 : 170);
    const y = (height - caption + 30) / 2;
    const xs = number === 1 ? [middle] : [middle - reach, middle + reach];
    return { ...common, height, spots: xs.map((x) => spot(x, y, "below")) };
  }
  const top = caption + orb / 2;
  const bottom = top + (isNarrow ? 250 : 220);
  const upper = number === 3 ? [middle] : [middle - reach, middle + reach];
  const lower = [middle + reach, middle - reach];
  const spots = [...upper.map((x) => spot(x, top, "above")), ...lower.map((x) => spot(x, bottom, "below"))];
  return { ...common, height: bottom + top, spots };
}

/**
 * @param {number} number
 * @param {number} width
 * @returns {Layout}
 */
function ring(number, width) {
  const [height, orb] = [600, number <= 8 ? 76 : 52];
  const radiusY = height / 2 - orb / 2 - 50;
  const radiusX = Math.min(width / 2 - orb / 2 - 120, radiusY * 1.25);
  const spots = Array.from({ length: number }, (_, index) => {
    const angle = (2 * Math.PI * index) / number;
    const [x, y] = [width / 2 + radiusX * Math.sin(angle), height / 2 - radiusY * Math.cos(angle)];
    const isUpright = Math.abs(Math.sin(angle)) < 0.3;
    /** @type {Spot["side"]} */
    const side = isUpright ? (y < height / 2 ? "above" : "below") : x < width / 2 ? "left" : "right";
    const between = 2 * radiusX * Math.sin(Math.PI / number) * (number % 2 ? 0.9 : 1.5);
    return { x, y, side, room: isUpright ? between : Math.min(x, width - x) - orb / 2 - 2 * EDGE };
  });
  return { height, orb, spots, isRoomy: false, isColumns: false };
}

/**
 * Two columns hold any number of machines, on a phone too.
 * @param {number} number
 * @param {number} width
 * @returns {Layout}
 */
function columns(number, width) {
  const [orb, pitch, rows] = [44, 58, Math.ceil(number / 2)];
  const reach = Math.min(width * 0.17, 160);
  const room = width / 2 - reach - orb / 2 - EDGE - 2;
  const spots = Array.from({ length: number }, (_, index) => {
    /** @type {Spot["side"]} */
    const side = index < rows ? "left" : "right";
    return { x: width / 2 + (index < rows ? -reach : reach), y: EDGE + pitch * ((index % rows) + 0.5), side, room };
  });
  return { height: rows * pitch + 2 * EDGE, orb, spots, isRoomy: false, isColumns: true };
}

/**
 * @param {number} number
 * @param {number} width
 */
export function arrange(number, width) {
  if (number <= MOST_ROOMY) return roomy(number, width);
  return width < NARROW || number > MOST_IN_A_RING ? columns(number, width) : ring(number, width);
}

/**
 * A link's path, and the place of its label.
 * @param {Layout} layout
 * @param {number} width
 * @param {Spot} a
 * @param {Spot} b
 */
export function route({ isColumns, spots }, width, a, b) {
  const [from, to] = a.y <= b.y ? [a, b] : [b, a];
  const pull = from.x + (width / 2 - from.x) * Math.min(1.4, 0.45 + (to.y - from.y) / 300);
  const bend = from.x === to.x ? pull : width / 2;
  const way = isColumns ? `C${bend} ${from.y} ${bend} ${to.y}` : "L";
  // The two diagonals of a square meet in their middles, so one label moves up and the other down.
  const isDiagonal = spots.length === MOST_ROOMY && from.x !== to.x && from.y !== to.y;
  const along = isDiagonal ? (from.x < to.x ? 0.3 : 0.7) : 0.5;
  const label = { x: from.x + (to.x - from.x) * along, y: from.y + (to.y - from.y) * along };
  return { path: `M${from.x} ${from.y}${way} ${to.x} ${to.y}`, label };
}
