// One visit to three real nodes. Each test goes on where the last one ended.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync, truncateSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { after, before, it } from "node:test";
import { byKeyboard, chooseSettings, eventually, fixture, openPage, say, serve, showView, twinOf } from "./support.js";

const KEY = "open sesame";
const MODEL = "llama-8x2";
const HOSTILE = "<img src=x onerror=alert(1)>";
const TOKENS = 600;

export function realNodes(browser) {
  const nodes = [];
  let page, faults, folder, flags;
  const status = async () => (await fetch(`${nodes[0].url}/v1/cluster`, { headers: { "x-api-key": KEY } })).json();
  const card = (name) => page.getByRole("article", { name, exact: true });
  const assertNoMarkup = async () => assert.equal(await page.locator("main :is(img, script, iframe)").count(), 0);

  before(async () => {
    folder = mkdtempSync(join(tmpdir(), "pyrosome-models-"));
    for (const name of [MODEL, "damaged"]) cpSync(fixture(`models/${MODEL}`), join(folder, name), { recursive: true });
    truncateSync(join(folder, "damaged/model-00002-of-00003.safetensors"), 4000);
    flags = ["--models-dir", folder, "--memory=1GiB"];
    nodes.push(await serve("a", [...flags, "--api-key", KEY]));
    for (const name of [HOSTILE, "c"]) nodes.push(await serve(name, [...flags, "--peer", nodes[0].listen]));
    ({ page, faults } = await openPage(await browser, nodes[0].url));
  });

  after(async () => {
    await page?.context().close();
    await Promise.all(nodes.map((node) => node.kill()));
    rmSync(folder, { recursive: true, force: true });
  });

  it("asks for the API key, and refuses a wrong one", async () => {
    const response = await page.goto(nodes[0].url);
    assert.match(response.headers()["content-security-policy"], /^default-src 'none'/);
    const field = page.getByLabel("API key", { exact: true });
    await field.fill("wrong");
    await field.press("Enter");
    await page.getByText("That is not this node's API key").waitFor();
    assert.equal(await page.locator(".orb").count(), 0);
    await field.fill(` ${KEY} `);
    await field.press("Enter");
    await page.getByText("No model is running").waitFor();
    assert.deepEqual(await page.evaluate(() => Object.keys(localStorage)), []);
  });

  it("draws three machines with their links, and a name with HTML as text", async () => {
    await page
      .locator(".link-label", { hasText: /[µm]s.*B\/s/ })
      .nth(2)
      .waitFor();
    assert.deepEqual(await page.locator(".caption strong").allTextContents(), [HOSTILE, "a", "c"]);
    await assertNoMarkup();
  });

  it("explains a refusal, and launches a chosen plan, by keyboard alone", async () => {
    await byKeyboard(page.getByRole("link", { name: "Launch a model" }));
    await byKeyboard(page.getByRole("link", { name: MODEL }));
    assert(await page.getByRole("radio", { name: "Best" }).isChecked());
    const split = page.getByLabel("Split");
    await byKeyboard(split, "e");
    await page.getByText("No plan fits").waitFor();
    assert.match(await page.getByRole("region", { name: "Unavailable" }).textContent(), /experts/);
    await byKeyboard(split, "ArrowUp");
    await page.getByRole("radio", { name: "Pipeline over 3", checked: true }).waitFor();
    await byKeyboard(page.getByRole("button", { name: "Launch", exact: true }));
    await card(MODEL).getByText("Ready").waitFor();
    assert.deepEqual((await page.locator(".chip").allTextContents()).sort(), ["layer 1", "layer 2", "layer 3"]);
    await byKeyboard(card(MODEL).getByRole("button", { name: "Chat" }));
    await page.getByText("Ask anything").waitFor();
  });

  it("renders a model's Markdown, and its HTML as text", async () => {
    const schema = { type: "string", const: `**bold** ${HOSTILE} <script>alert(1)</script>` };
    const forced = { response_format: { type: "json_schema", json_schema: { name: "forced", schema } } };
    await chooseSettings(page, { Temperature: "0", "Further request fields": JSON.stringify(forced) });
    const answer = await say(page, HOSTILE);
    await answer.getByText("tokens/s").waitFor();
    const text = await answer.locator(".markdown").textContent();
    assert.equal(text.trim(), `"bold ${HOSTILE} <script>alert(1)</script>"`);
    assert.equal(await answer.locator("strong").textContent(), "bold");
    await assertNoMarkup();
  });

  it("shows the findings, and the time of each rank", async () => {
    await showView(page, "Health");
    await card(MODEL)
      .getByRole("row", { name: HOSTILE })
      .getByText(/\d\s[µm]s/)
      .first()
      .waitFor();
    await page.getByRole("button", { name: "Check again" }).waitFor();
    assert.equal(await page.getByRole("alert").count(), 0);
    await assertNoMarkup();
    await page.goBack();
  });

  it("finishes an answer when a node is killed, and shows the node as down", async () => {
    await chooseSettings(page, { "Most tokens": `${TOKENS}`, "Further request fields": '{"ignore_eos": true}' });
    const { pid } = (await status()).instances[0].ranks.find((rank) => rank.node === "c");
    // A tiny model would finish before anything is drawn, so one rank runs only for moments at a time.
    process.kill(pid, "SIGSTOP");
    const throttle = setInterval(() => process.kill(pid, "SIGCONT") && process.kill(pid, "SIGSTOP"), 20);
    let answer;
    try {
      answer = await say(page, "Why is the sky blue?");
      await answer.locator(".markdown").getByText(/\S/).first().waitFor();
    } finally {
      clearInterval(throttle);
      await nodes[2].kill();
      process.kill(pid, "SIGKILL");
    }
    await answer.getByText(`${TOKENS} tokens`).waitFor();
    assert.match(await answer.getByRole("status").textContent(), /^Failover.*\bc\b/);
    assert.equal(await answer.getByRole("alert").count(), 0);

    await showView(page, "Cluster");
    await page.getByRole("button", { name: "c, down" }).waitFor();
    await card(MODEL).getByText("Degraded").waitFor();
    assert.equal(await page.locator(".down .chip").count(), 0);
    assert.equal(await page.locator(".link-label").count(), 1);
    await showView(page, "Health");
    await page.locator(".finding", { hasText: "node-down" }).getByText("Fix").waitFor();
  });

  it("copies a finding's command, which a shell takes as it is", async () => {
    await page.locator(".finding", { hasText: "node-down" }).getByRole("button", { name: "to run on c" }).click();
    await page.getByRole("button", { name: "Copied" }).waitFor();
    const command = await page.evaluate(() => navigator.clipboard.readText());
    const env = { PATH: dirname(process.env.PYROSOME_BINARY) };
    assert.match(execFileSync("/bin/sh", ["-c", `${command} --help`], { env }).toString(), /Usage: pyrosome serve/);
  });

  it("keeps the conversation over a reload, and stops an answer on Escape", async () => {
    await showView(page, "Chat");
    await page.reload();
    await page.getByRole("link", { name: HOSTILE }).click();
    await page.getByText(`${TOKENS} tokens`).waitFor();
    const [{ pid }] = (await status()).instances[0].ranks;
    process.kill(pid, "SIGSTOP");
    try {
      const answer = await say(page, "Go on");
      await page.keyboard.press("Escape");
      await answer.getByText("stopped").waitFor();
    } finally {
      process.kill(pid, "SIGCONT");
    }
    await eventually("the request has ended", async () => (await status()).instances[0].running_requests === 0);
  });

  it("unloads a model, and shows why another fails", async () => {
    await showView(page, "Cluster");
    await card(MODEL).getByRole("button", { name: "Unload" }).click();
    await page.getByText("No model is running").waitFor();
    const request = { method: "POST", headers: { "x-api-key": KEY }, body: JSON.stringify({ model: "damaged" }) };
    await fetch(`${nodes[0].url}/v1/cluster/load`, request);
    await card("damaged").getByRole("alert").getByText("model-00002-of-00003.safetensors").waitFor();
    await card("damaged").getByRole("button", { name: "Remove" }).click();
    await card("damaged").waitFor({ state: "detached" });
  });

  it("locks every tab when one forgets the key", async () => {
    const unlock = async (tab) => {
      await tab.getByLabel("API key", { exact: true }).fill(KEY);
      await tab.keyboard.press("Enter");
      await tab.getByText("No model is running").waitFor();
    };
    const twin = await twinOf(page);
    await unlock(twin);
    await twin.getByRole("button", { name: "Forget the API key" }).click();
    for (const tab of [twin, page]) {
      await tab.getByText("This node asks for its API key").waitFor();
      assert(!(await tab.evaluate(() => JSON.stringify([localStorage, sessionStorage]))).includes(KEY));
    }
    await twin.close();
    await unlock(page);
  });

  it("says when its node is gone, and comes back with it", async () => {
    await nodes[0].kill();
    await page.getByRole("alert").getByText("Disconnected").waitFor();
    nodes.push(await serve("again", [...flags, `--port=${new URL(nodes[0].url).port}`]));
    await page.getByText("One machine so far").waitFor();
    assert.equal(await page.getByRole("alert").count(), 0);
  });

  it("met no script error, broke no policy and asked no other host", () => assert.deepEqual(faults, []));
}
