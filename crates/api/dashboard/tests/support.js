// Real nodes on loopback, and a browser that must not see a script error, a broken policy or a foreign request.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

/** Only a hang takes this long. */
const PATIENCE_MS = Number(process.env.PYROSOME_PATIENCE_S ?? 120) * 1000;
const MOST_TABS = 80;
const CLUSTER_KEY = randomBytes(32).toString("hex");

export const fixture = (name) => fileURLToPath(new URL(`../../../../tests/fixtures/${name}`, import.meta.url));

export async function eventually(what, look) {
  for (const start = Date.now(); ; await sleep(25)) {
    const found = await look();
    if (found) return found;
    assert(Date.now() - start < PATIENCE_MS, `timed out waiting until ${typeof what === "function" ? what() : what}`);
  }
}

/** An `it` for tests that build on each other. After one has failed, the rest would only wait in vain. */
export function steps() {
  let isBroken = false;
  return (name, body) =>
    it(name, async (test) => {
      if (isBroken) return test.skip("an earlier step failed");
      isBroken = true;
      await body();
      isBroken = false;
    });
}

export async function serve(name, flags, variables = {}, home = mkdtempSync(join(tmpdir(), "pyrosome-"))) {
  const env = {
    PYROSOME_HOME: home,
    HF_HOME: home,
    HF_ENDPOINT: "http://127.0.0.1:1",
    PYROSOME_CLUSTER_KEY: CLUSTER_KEY,
  };
  const common = ["serve", "--no-discovery", "--listen=127.0.0.1:0", "--threads=1", "--name", name];
  const port = flags.some((flag) => flag.startsWith("--port")) ? [] : ["--port=0"];
  const options = { env: { ...env, ...variables }, stdio: ["ignore", "ignore", "pipe"] };
  const child = spawn(process.env.PYROSOME_BINARY, [...common, ...port, ...flags], options);
  const exit = once(child, "exit");
  const end = () => child.kill("SIGKILL");
  process.once("exit", end);
  let log = "";
  child.stderr.on("data", (text) => {
    log += text;
  });
  const [, url, listen] = await eventually("the node is up", () => {
    assert.equal(child.exitCode, null, log);
    return log.match(/API on (\S+) and peers on (\S+)\n/);
  });
  /** Its state folder stays, for another `serve`. */
  const crash = async () => {
    end();
    await exit;
    process.off("exit", end);
    child.stderr.destroy();
  };
  const kill = async () => {
    await crash();
    rmSync(home, { recursive: true, force: true, maxRetries: 5 });
  };
  /** A POST if there is a body. */
  const ask = async (path, body) => {
    const response = await fetch(`${url}/v1/${path}`, body && { method: "POST", body: JSON.stringify(body) });
    const answer = await response.json();
    assert(response.ok, JSON.stringify(answer));
    return answer;
  };
  return { name, url, listen, home, crash, kill, ask };
}

/** A server of the test's own. */
export async function listen(answer) {
  const server = createServer(answer).listen(0, "127.0.0.1");
  await once(server, "listening");
  const close = () => server.close().closeAllConnections();
  return { url: `http://127.0.0.1:${server.address().port}`, close };
}

export const startBrowser = () =>
  chromium.launch({ executablePath: process.env.PYROSOME_CHROMIUM, args: ["--disable-gpu", "--disable-quic"] });

/** So that a change of the page needs no build. The node's own headers stay, and with them its policy. */
async function takePageFromDisk(context) {
  const file = (name) => fileURLToPath(new URL(`../page/${name}`, import.meta.url));
  await context.route(/\/dashboard\//, (route) =>
    route.fulfill({ path: file(route.request().url().split("/dashboard/")[1]) }),
  );
  await context.route(
    ({ pathname }) => pathname === "/",
    async (route) => route.fulfill({ response: await route.fetch(), path: file("index.html") }),
  );
}

/** The page, and a list that fills with what must never happen, also in further tabs of its context. */
export async function openPage(browser, url) {
  const context = await browser.newContext({
    reducedMotion: "reduce",
    permissions: ["clipboard-read", "clipboard-write"],
  });
  context.setDefaultTimeout(PATIENCE_MS);
  if (process.env.PYROSOME_PAGE_FROM_DISK) await takePageFromDisk(context);
  const faults = [];
  context.on("weberror", (error) => faults.push(error.error().stack || error.error().message));
  context.on("request", (request) => request.url().startsWith(url) || faults.push(`a request to ${request.url()}`));
  context.on("console", (message) => {
    if (message.type() === "error" && !message.text().startsWith("Failed to load resource"))
      faults.push(message.text());
  });
  return { page: await context.newPage(), faults };
}

/** Another tab at the same address. */
export async function twinOf(page) {
  const twin = await page.context().newPage();
  await twin.goto(page.url());
  return twin;
}

/** Reaches an element with the Tab key alone, and presses a key there. */
export async function byKeyboard(locator, key = "Enter") {
  await locator.waitFor();
  for (let tabs = 0; !(await locator.evaluate((element) => element === document.activeElement)); tabs++) {
    assert(tabs < MOST_TABS, `Tab does not reach ${locator}`);
    await locator.page().keyboard.press("Tab");
  }
  await locator.page().keyboard.press(key);
}

export async function showView(page, title) {
  await page.getByRole("navigation").getByRole("link", { name: title }).press("Enter");
  await page.getByRole("heading", { level: 1, name: title }).waitFor();
}

export async function chooseSettings(page, fields) {
  await page.getByRole("button", { name: "Settings" }).press("Enter");
  for (const [label, text] of Object.entries(fields)) await page.getByLabel(label).fill(text);
  await page.getByRole("button", { name: "Save" }).press("Enter");
  await page.getByRole("dialog").waitFor({ state: "detached" });
}

/** Sends a message, and gives its answer, which may still grow. */
export async function say(page, text) {
  const answers = page.getByRole("article", { name: "Answer" });
  const answer = answers.nth(await answers.count());
  const message = page.getByRole("textbox", { name: "Message" });
  await message.fill(text);
  await page.getByRole("button", { name: "Send", disabled: false }).waitFor();
  await message.press("Enter");
  await answer.waitFor();
  return answer;
}
