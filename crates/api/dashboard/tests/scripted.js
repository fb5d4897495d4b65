// The page from a real node, with scripted answers for what real ones cannot be made to say here.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, it } from "node:test";
import { imaginedAnswer, imaginedStatus } from "./imagined.js";
import { fixture, openPage, say, serve, showView } from "./support.js";

/** The pairs of things on the map that cover each other, and whatever reaches past the map or the window. */
function collisions() {
  const boxes = [...document.querySelectorAll(".orb, .caption > *, .link-label")].map((element) => {
    // A ring leaves the corners of its box free.
    const [box, inset] = [element.getBoundingClientRect(), element.matches(".orb") ? element.offsetWidth / 7 : 0.5];
    const [left, right, top, bottom] = [box.left + inset, box.right - inset, box.top + inset, box.bottom - inset];
    return { text: element.textContent, left, right, top, bottom };
  });
  const map = document.querySelector(".map")?.getBoundingClientRect();
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isOutside = (box) =>
    box.left < map.left || box.right > map.right || box.top < map.top || box.bottom > map.bottom;
  return [
    ...boxes.flatMap((a, index) => boxes.slice(0, index).flatMap((b) => (meet(a, b) ? `${a.text} | ${b.text}` : []))),
    ...boxes.filter(isOutside).map((box) => `${box.text} is outside`),
    ...(document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : []),
  ];
}

export function scriptedAnswers(browser) {
  let node, page, faults;
  let count = 4;
  const scripts = new Map();
  const refresh = () => page.evaluate(async () => (await import("/dashboard/lib/live.js")).refresh());
  const frame = () =>
    page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
  const scriptChat = (body) => scripts.set("/v1/chat/completions", (route) => route.fulfill({ body }));
  const chunk = (choice) => `data: ${JSON.stringify({ choices: [choice] })}\n\n`;

  before(async () => {
    node = await serve("scripted", ["--no-worker"]);
    ({ page, faults } = await openPage(await browser, node.url));
    await page.route("**/v1/**", (route) => {
      const path = new URL(route.request().url()).pathname;
      return scripts.has(path) ? scripts.get(path)(route) : route.fulfill({ body: imaginedAnswer(count, path) });
    });
  });

  after(async () => {
    await page?.context().close();
    await node?.kill();
  });

  it("shows that it waits for the first status", async () => {
    const asked = new Promise((resolve) => scripts.set("/v1/cluster", resolve));
    await page.goto(node.url);
    await page.getByText("Asking the cluster").waitFor();
    const route = await asked;
    scripts.clear();
    await route.abort();
    await page.locator(".orb").first().waitFor();
  });

  it("keeps the map free of overlaps from 1 to 24 machines, on a desktop and a phone", async () => {
    for (const width of [1360, 700, 360]) {
      await page.setViewportSize({ width, height: 800 });
      for (count of [1, 2, 3, 4, 5, 9, 16, 17, 24]) {
        await refresh();
        await page.waitForFunction((number) => document.querySelectorAll(".orb").length === number, count);
        await frame();
        assert.deepEqual(await page.evaluate(collisions), [], `${count} machines in ${width} pixels`);
      }
    }
  });

  it("draws the link that an instance was told to use, and not the best one", async () => {
    const status = imaginedStatus(2);
    status.links.push(...status.links.map((link) => ({ ...link, kind: "tcp", preferred: false })));
    scripts.set("/v1/cluster", (route) => route.fulfill({ json: status }));
    for (const kind of ["tcp", "rdma"]) {
      for (const rank of status.instances.flatMap(({ ranks }) => ranks)) rank.transports = [kind];
      await refresh();
      await page.waitForFunction((name) => document.querySelector(`.wire.${name}:only-child`), kind);
    }
    scripts.clear();
    await refresh();
  });

  it("fits every other view on a phone, and points at missing cables and the slow machine", async () => {
    count = 16;
    await showView(page, "Health");
    await page.getByText("No cable", { exact: true }).nth(1).waitFor();
    await page.getByText("studio-2 is the slow machine").waitFor();
    assert.deepEqual(await page.evaluate(collisions), []);
    await showView(page, "Connect");
    assert.deepEqual(await page.evaluate(collisions), []);
    await showView(page, "Models");
    await page.getByLabel("Model name").fill(" org/repo ");
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: "org/repo", exact: true }).waitFor();
    await page.getByRole("radio", { name: "Best" }).waitFor();
    assert.deepEqual(await page.evaluate(collisions), []);
    await page.setViewportSize({ width: 1360, height: 800 });
  });

  it("asks for exactly the plan that was chosen, refuses one that the planner would swap, and drops a failure that is over", async () => {
    const preview = JSON.parse(imaginedAnswer(count, "/v1/cluster/plan"));
    scripts.set("/v1/cluster/plan", (route) => {
      const { on } = route.request().postDataJSON();
      return route.fulfill({ json: { ...preview, plans: preview.plans.slice(on?.length === 1 ? 2 : 0) } });
    });
    await page.getByRole("radio", { name: "Pipeline over" }).check();
    await page.getByText("This plan cannot be asked for").waitFor();
    await page.getByRole("radio", { name: "Single node" }).check();
    const asked = new Promise((resolve) => scripts.set("/v1/cluster/load", resolve));
    await page.getByRole("button", { name: "Launch", exact: true }).click();
    const route = await asked;
    assert.deepEqual(route.request().postDataJSON(), {
      model: "org/repo",
      on: ["studio-1"],
      split: "pipeline",
      background: true,
    });
    await route.fulfill({ status: 422, json: { error: { message: "the disk is full" } } });
    await page.getByRole("alert").getByText("the disk is full").waitFor();

    const status = imaginedStatus(count);
    status.instances[0].model = "Org/Repo";
    scripts.set("/v1/cluster", (route) => route.fulfill({ json: status }));
    await refresh();
    await page.getByText("the disk is full").waitFor({ state: "detached" });
    scripts.clear();
  });

  it("folds reasoning, loads no image, links to no script, and tells a cut stream from an end", async () => {
    await showView(page, "Chat");
    const content =
      "![cat](http://127.0.0.1:1/cat.png) [run](javascript:alert(1)) <b onclick=alert(1)>x</b>\n\n3. third";
    scriptChat(chunk({ delta: { reasoning_content: "Let me see." } }) + chunk({ delta: { content } }));
    const answer = await say(page, "Hello");
    await answer.getByRole("alert").getByText("broke before the answer ended").waitFor();
    const links = await answer.locator("a").evaluateAll((all) => all.map((link) => link.getAttribute("href")));
    assert.deepEqual(links, ["http://127.0.0.1:1/cat.png", null]);
    assert.equal(await answer.locator("img, b").count(), 0);
    assert.equal(await answer.locator("ol").getAttribute("start"), "3");
    assert.equal(await answer.getByText("Let me see.").count(), 0);
    await answer.getByText("Reasoning").press("Enter");
    await answer.getByText("Let me see.").waitFor();
  });

  it("opens a conversation of format 1, and leaves a newer or damaged one as it is", async () => {
    const stored = readFileSync(fixture("state/conversation-1.json"), "utf8");
    const foreign = {
      "pyrosome.conversation.newer": JSON.stringify({ ...JSON.parse(stored), id: "newer", version: 2 }),
      "pyrosome.conversation.damaged": stored.slice(0, 50),
    };
    await page.evaluate((all) => Object.assign(localStorage, all), {
      ...foreign,
      "pyrosome.conversation.first": stored,
    });
    await page.reload();
    await page.getByText("2 stored conversations cannot be read").waitFor();
    await page.getByRole("link", { name: "Why is the sky blue?" }).click();
    await page.getByText("38.4 tokens/s").waitFor();
    scriptChat(chunk({ delta: { content: "Dust." }, finish_reason: "stop" }));
    const sent = page.waitForRequest("**/v1/chat/completions");
    await (await say(page, "And at dusk?")).getByText("Dust.").waitFor();
    const turns = (await sent).postDataJSON().messages.map((message) => message.content);
    assert.deepEqual(turns, ["Why is the sky blue?", "Air **scatters** blue light most.", "And at dusk?"]);

    await page.locator(".history .current").getByRole("button").press("Enter");
    await page.getByRole("dialog").getByRole("button", { name: "Delete", exact: true }).press("Enter");
    await page.getByText("Ask anything").waitFor();
    const left = await page.evaluate(() => ({ ...localStorage }));
    assert.deepEqual([left["pyrosome.conversation.first"], { ...left, ...foreign }], [undefined, left]);
  });

  it("met no script error, broke no policy and asked no other host", () => assert.deepEqual(faults, []));
}
