// A chat about images, with a real node.

import assert from "node:assert/strict";
import { after, before, it } from "node:test";
import { chooseSettings, eventually, fixture, openPage, say, serve, showView } from "./support.js";

export function pictures(browser) {
  let node, page, faults;
  const tiles = async () => (await (await fetch(`${node.url}/v1/cluster`)).json()).instances[0].encoded_tiles;
  const answered = async (text) => {
    const answer = await say(page, text);
    await answer.locator("footer").waitFor();
    return answer.textContent();
  };
  const attach = async (file) => {
    const choosing = page.waitForEvent("filechooser");
    await page.getByRole("button", { name: "Add images" }).click();
    await (await choosing).setFiles(file);
  };

  before(async () => {
    node = await serve("a", ["--models-dir", fixture("towers"), "--memory=2GiB"]);
    ({ page, faults } = await openPage(await browser, node.url));
    await page.goto(node.url);
    await showView(page, "Chat");
    await page.getByLabel("Model", { exact: true }).selectOption("qwen3-vl");
    await chooseSettings(page, { "Most tokens": "4" });
  });

  after(async () => {
    await page?.context().close();
    await node?.kill();
  });

  it("sends the images that were not removed, and still has them after a reload", async () => {
    await attach(["shapes.png", "turned.jpg"].map((name) => fixture(`pictures/${name}`)));
    await page.getByRole("button", { name: "Remove turned.jpg" }).click();
    await page.reload();
    await page.locator(".composer").getByRole("img", { name: "shapes.png" }).waitFor();
    await answered("What is this?");
    assert.equal(await tiles(), 1);
    await page.reload();
    const image = page.getByRole("article", { name: "Your message" }).getByRole("img", { name: "shapes.png" });
    await eventually("it is drawn", () => image.evaluate((element) => element.naturalWidth === 150));
    assert.match(await answered("And now?"), /\d{3} cached/);
    assert.equal(await tiles(), 1);
  });

  it("names a file that cannot be used, and goes on without it", async () => {
    await attach({ name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("a") });
    await page.getByText("notes.txt is no PNG").waitFor();
    await attach({ name: "<b>.png", mimeType: "image/png", buffer: Buffer.from("a") });
    await page.getByRole("button", { name: "Remove <b>.png" }).waitFor();
    assert.match(await answered("This?"), /"<b>.png" is no PNG/);
    assert.match(await answered("Never mind."), /cached/);
    assert.deepEqual(faults, []);
  });
}
