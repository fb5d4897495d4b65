// Three real nodes with empty stores, and a hub. Each test goes on where the last one ended.

import assert from "node:assert/strict";
import { after, before } from "node:test";
import { startHub } from "./hub.js";
import { chooseSettings, eventually, openPage, say, serve, showView, steps } from "./support.js";

const SHORT_NAME = "smollm2:360m";
const MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct";

export function emptyStores(browser) {
  const it = steps();
  const nodes = {};
  let hub, page, faults;
  const start = async (name, peer) => {
    const flags = ["--memory=1GiB", ...(peer ? ["--peer", nodes[peer].listen] : [])];
    nodes[name] = await serve(name, flags, { HF_ENDPOINT: hub.url }, nodes[name]?.home);
  };
  const awaitUp = (node, count) =>
    eventually(`${count} nodes are up`, async () => {
      return (await node.ask("cluster")).nodes.filter(({ state }) => state === "up").length === count;
    });
  const card = (name) => page.getByRole("article", { name, exact: true });
  const launchButton = () => page.getByRole("button", { name: "Launch", exact: true });
  const plan = async (name, heading = name) => {
    await page.getByLabel("Model name").fill(name);
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: heading, exact: true }).waitFor();
  };
  const copies = async () => {
    const { models } = await nodes.b.ask("cluster/files");
    return models.flatMap((model) => model.copies.map(({ node, extent }) => `${node} ${extent}`));
  };

  before(async () => {
    hub = await startHub(MODEL);
    await start("a");
    await Promise.all(["b", "c"].map((name) => start(name, "a")));
    await awaitUp(nodes.b, 3);
    ({ page, faults } = await openPage(await browser, "http://127.0.0.1:"));
    await page.goto(`${nodes.a.url}/#/models`);
  });

  after(async () => {
    await page?.context().close();
    await Promise.all(Object.values(nodes).map((node) => node.kill()));
    hub?.close();
  });

  it("tells a misspelt name from a model that is too large", async () => {
    await page.getByText("No machine has a model yet").waitFor();
    await plan("acme/hgue");
    await page.getByRole("alert").getByText("no repository acme/hgue").waitFor();
    await plan("acme/huge");
    await page.getByText("No plan fits").waitFor();
    assert.match(await page.getByRole("region", { name: "Unavailable" }).textContent(), /3\d\d(\.\d)? GiB/);
    assert(await launchButton().isDisabled());
  });

  it("offers only names that the node knows, finds the others, and takes a page's address", async () => {
    const known = (await nodes.a.ask("cluster/short-names")).short_names.map(({ name }) => name);
    const offered = () => page.locator(".entries strong").allTextContents();
    await page.getByLabel("Model name").fill("");
    await page.getByRole("button", { name: `Show all ${known.length} names` }).waitFor();
    const featured = await offered();
    assert(featured.length > 0 && featured.every((name) => known.includes(name)), `${featured}`);
    await page.getByLabel("Model name").fill("Gemma3:2");
    await page.getByRole("link", { name: "gemma3:27b" }).waitFor();
    assert.deepEqual(await offered(), ["gemma3:270m", "gemma3:27b"]);
    await plan("smolm2:360m");
    await page.getByRole("alert").getByText(`did you mean ${SHORT_NAME}`).waitFor();
    await plan(` https://huggingface.co/${MODEL}/tree/main `, MODEL);
    await page.getByRole("radio", { name: "Best" }).waitFor();
  });

  it("plans a listed model without its weights, and launches it on picked machines with one click", async () => {
    await page.getByLabel("Model name").fill("");
    await page.getByRole("link", { name: SHORT_NAME }).click();
    await page.getByText(`${SHORT_NAME} is ${MODEL}`).waitFor();
    await page.getByText("after a download of").waitFor();
    assert.equal(hub.weightBytes, 0);
    await page.getByLabel("Split").selectOption("tensor");
    for (const name of ["b", "c"]) await page.getByRole("checkbox", { name, exact: true }).check();
    await page.getByText("Tensor over 2 on").waitFor();
    await page.getByLabel("Context", { exact: true }).fill("lots");
    await page.getByText("The context must be a number").waitFor();

    // The mouse goes where the button was before the typing, and does not wait for the page.
    hub.release = hub.hold();
    const { x, y } = await launchButton().boundingBox();
    await page.getByLabel("Context", { exact: true }).fill("1k");
    await page.mouse.click(x + 10, y + 10);
    await card(MODEL).getByText("From the hub").waitFor();
  });

  it("goes on with that launch after a reload, and on the other nodes when the downloading one dies", async () => {
    await page.reload();
    await card(MODEL).getByRole("progressbar", { name: "Download on a" }).waitFor();
    await card(MODEL).getByText("Downloading", { exact: true }).waitFor();
    await nodes.a.crash();
    await page.goto(nodes.b.url);
    await card(MODEL)
      .getByRole("progressbar", { name: /Download on [bc]/ })
      .waitFor();
    hub.release();
    await card(MODEL).getByText("Ready").waitFor();
    const [{ shape, context, ranks }] = (await nodes.b.ask("cluster")).instances;
    assert.deepEqual([shape, context, ranks.map(({ node }) => node).sort()], ["tensor over 2", 1024, ["b", "c"]]);
  });

  it("chats with it", async () => {
    await card(MODEL).getByRole("button", { name: "Chat" }).click();
    await chooseSettings(page, { "Most tokens": "8", "Further request fields": '{"ignore_eos": true}' });
    await (await say(page, "Hello")).getByText(/SmolLM2.* 8 tokens/).waitFor();
    const chat = page.url();
    await page.goto(`${nodes.b.url}/#/models/${SHORT_NAME}`);
    await page.getByText("It is ready, as tensor over 2").waitFor();
    await page.getByRole("button", { name: "Show all" }).waitFor();
    await page.getByRole("link", { name: /SmolLM2.*Loaded/ }).waitFor();
    assert.equal(await page.getByRole("link", { name: SHORT_NAME }).count(), 0);
    await page.goto(chat);
  });

  it("leaves old turns out when the context is full, and says which", async () => {
    const long = (word) => `${word} `.repeat(400 / (word.length + 1));
    await (await say(page, long("x"))).getByText("8 tokens").waitFor();
    await (await say(page, long("y"))).getByText("8 tokens").waitFor();
    assert.equal(await page.getByRole("note").count(), 0);
    await (await say(page, long("z"))).getByText("8 tokens").waitFor();
    await page.getByRole("note").getByText("The 4 messages above did not fit").waitFor();
    assert.match(await page.locator(".cutoff + article").textContent(), /^y y/);

    await (await say(page, "q ".repeat(2000))).getByText("alone is too long").waitFor();
    await (await say(page, "Never mind")).getByText("8 tokens").waitFor();
  });

  it("knows that a quantization of its files needs no download", async () => {
    await nodes.b.ask("cluster/unload", { model: MODEL });
    await showView(page, "Models");
    await plan(`${MODEL}:Q8_0`);
    await page.getByRole("radio", { name: "Best" }).waitFor();
    const detail = page.getByRole("region", { name: "Plans" });
    assert.doesNotMatch(await detail.textContent(), /download/i);
    await nodes.b.ask("cluster/load", { model: `${MODEL}:Q8_0`, nodes: 1 });
    await detail.getByText("It is ready").waitFor();
    assert.match(await detail.textContent(), /On [bc] · /);
    await page.getByLabel("Model name").fill("");
    await page.getByRole("link", { name: /SmolLM2.*Loaded/ }).click();
    await detail.getByText(`in use as ${MODEL}:Q8_0`).waitFor();
    await nodes.b.ask("cluster/unload", { model: `${MODEL}:Q8_0` });
    await detail.getByText("in use as").waitFor({ state: "detached" });
  });

  it("offers only the plan that the shards allow, when no whole copy is left", async () => {
    await start("a", "b");
    await awaitUp(nodes.b, 3);
    await nodes.b.ask("cluster/pull", { model: MODEL, on: ["a"] });
    await nodes.b.ask("cluster/remove", { model: MODEL, on: ["b", "c"] });
    await nodes.b.ask("cluster/load", { model: MODEL, on: ["b", "c"], split: "tensor" });
    await nodes.b.ask("cluster/unload", { model: MODEL });
    await nodes.b.ask("cluster/remove", { model: MODEL, on: ["a"] });
    assert.deepEqual(await copies(), ["b shard", "c shard"]);

    const sent = hub.weightBytes;
    await page.reload();
    await page.getByRole("radio", { name: /Tensor over 2 ?Best/ }).waitFor();
    assert.equal(await page.getByRole("radio").count(), 1);
    await launchButton().click();
    await card(MODEL).getByText("Ready").waitFor();
    assert.equal(hub.weightBytes, sent);
    await card(MODEL).getByRole("button", { name: "Unload" }).click();
    await page.getByText("No model is running").waitFor();

    await page.goBack();
    await nodes.c.crash();
    await page.getByText("after a download of").waitFor();
  });

  it("says that a node which is down still has to delete, and has it do so after all have restarted", async () => {
    await page.getByRole("button", { name: "Delete the files" }).click();
    await page.getByRole("dialog").getByText("down (c)").waitFor();
    await page.getByRole("button", { name: "Delete", exact: true }).click();
    await page.getByText("is not deleted everywhere yet").waitFor();
    await page.getByText("No machine has a model yet").waitFor();

    await Promise.all([nodes.a.crash(), nodes.b.crash()]);
    await start("b");
    await page.goto(`${nodes.b.url}/#/models`);
    await page.getByText("when they return: c.").waitFor();
    await start("c", "b");
    await page.getByText("is not deleted everywhere yet").waitFor({ state: "detached" });
    const { disks } = await nodes.b.ask("cluster/files");
    assert.deepEqual([disks.map(({ node }) => node), await copies()], [["b", "c"], []]);
  });

  it("says where a download stopped when its machine went down", async () => {
    hub.hold();
    await nodes.b.ask("cluster/pull", { model: MODEL, on: ["c"], background: true });
    await showView(page, "Cluster");
    await card(MODEL).getByText("From the hub").waitFor();
    await nodes.c.crash();
    await card("c")
      .getByText(/download of SmolLM2.* stopped at/)
      .waitFor();
  });

  it("met no script error, broke no policy and asked no other host", () => assert.deepEqual(faults, []));
}
