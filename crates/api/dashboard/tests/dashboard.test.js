// The suites share one browser.

import { after, describe } from "node:test";
import { answers } from "./answers.js";
import { conversations } from "./conversations.js";
import { emptyStores } from "./empty.js";
import { realNodes } from "./nodes.js";
import { pictures } from "./pictures.js";
import { scriptedAnswers } from "./scripted.js";
import { startBrowser } from "./support.js";

const browser = startBrowser();
after(async () => (await browser).close());

describe("three real nodes", () => realNodes(browser));
describe("a hub model, from empty stores", () => emptyStores(browser));
describe("conversations", () => conversations(browser));
describe("answers", () => answers(browser));
describe("images", () => pictures(browser));
describe("scripted answers", () => scriptedAnswers(browser));
