import { html } from "../lib/ui.js";

/** @param {number} x @param {number} y @param {number} r */
const circle = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

const PATHS = {
  cluster: `${circle(12, 5.5, 2.5)}${circle(5, 18, 2.5)}${circle(19, 18, 2.5)}M10.7 7.8l-4.4 8M13.3 7.8l4.4 8M7.5 18h9`,
  models: "M12 3l9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5",
  chat: "M6 4h12a3 3 0 0 1 3 3v7a3 3 0 0 1-3 3h-7l-5 4v-4a3 3 0 0 1-3-3V7a3 3 0 0 1 3-3z",
  health: "M3 12h4l3-7 4 14 3-7h4",
  connect: "M9 3v5M15 3v5M6 8h12v3a6 6 0 0 1-12 0zM12 17v4",
  theme: `${circle(12, 12, 8.5)}M12 3.5v17M12 8l5-2M12 12.5l8-3M12 17l8-3`,
  lock: "M5 11h14v9H5zM8 11V8a4 4 0 0 1 8 0v3",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  check: "M5 12.5l4.5 4.5L19 7",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  trash: "M4 7h16M9 7V4h6v3M6.5 7l1 13h9l1-13",
  send: "M12 19V5M6 11l6-6 6 6",
  image: `M4 5h16v14H4zM4 16l5-5 5 5 2-2 4 4${circle(15.5, 9.5, 1)}`,
  stop: "M7 7h10v10H7z",
  again: "M19.5 13a7.5 7.5 0 1 1-2-6.2L20 9M20 4v5h-5",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  settings: `M4 7h8M17 7h3M4 17h3M12 17h8${circle(14.5, 7, 2.5)}${circle(9.5, 17, 2.5)}`,
  edit: "M4 20l1-4L16.5 4.5l3 3L8 19zM14 7l3 3",
  previous: "M14 6l-6 6 6 6",
  next: "M10 6l6 6-6 6",
  menu: "M4 7h16M4 12h16M4 17h16",
  warning: "M12 4l9.5 16h-19zM12 10v4.5M12 17.3v.2",
  error: `${circle(12, 12, 9)}M9 9l6 6M15 9l-6 6`,
  info: `${circle(12, 12, 9)}M12 11v5M12 7.8v.2`,
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {{name: IconName}} props */
export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${PATHS[name]} /></svg>`;
