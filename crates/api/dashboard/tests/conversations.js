// Nothing that a user wrote or was answered is lost: between tabs, to a failure, to a full storage, or to an upgrade.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { text } from "node:stream/consumers";
import { after, before, it } from "node:test";
import { isDeepStrictEqual } from "node:util";
import { newChat, startRelay } from "./relay.js";
import { eventually, fixture, say, twinOf } from "./support.js";

const entryOf = (page) => `pyrosome.conversation.${page.url().split("/").at(-1)}`;
const box = (page) => page.getByRole("textbox", { name: "Message" });
const texts = (page) => page.locator(".bubble, .answer > .markdown").allTextContents();

async function shows(page, expected) {
  let shown;
  const look = async () => {
    shown = (await texts(page)).map((one) => one.trim());
    return isDeepStrictEqual(shown, expected);
  };
  await eventually(() => `the tab shows ${expected}, and not ${shown}`, look);
}

async function confirm(button) {
  await button.press("Enter");
  await button.page().getByRole("dialog").getByRole("button", { name: "Delete", exact: true }).press("Enter");
}

export function conversations(browser) {
  let relay, page, twin;
  const exchange = async (tab, question, reply) => {
    const answer = await say(tab, question);
    const stream = await relay.next();
    stream.end(reply);
    await answer.getByText("2 tokens").waitFor();
    return { answer, stream };
  };

  before(async () => {
    relay = await startRelay(browser);
    page = relay.page;
  });
  after(() => relay?.close());

  it("keeps the turns of two tabs, one of which is answering", async () => {
    await say(page, "one");
    const first = await relay.next();
    first.write("be");
    twin = await twinOf(page);
    await twin.getByText("Another tab is writing").waitFor();
    await shows(twin, ["one", "be"]);
    assert.deepEqual((await exchange(twin, "two", "second")).stream.texts, ["one", "be", "two"]);
    first.end("gun");
    for (const tab of [page, twin]) await shows(tab, ["one", "begun", "two", "second"]);
    await page.reload();
    await shows(page, ["one", "begun", "two", "second"]);
  });

  it("mends what a tab overwrites before it has heard of another's turn", async () => {
    const stale = JSON.parse(await twin.evaluate((entry) => localStorage[entry], entryOf(twin)));
    await exchange(page, "three", "third");
    stale.messages.push({ id: "racing", revision: 0, role: "user", content: "four" });
    await twin.evaluate(([entry, one]) => localStorage.setItem(entry, JSON.stringify(one)), [entryOf(twin), stale]);
    await shows(page, ["one", "begun", "two", "second", "four", "three", "third"]);
    await twin.reload();
    await shows(twin, ["one", "begun", "two", "second", "four", "three", "third"]);
  });

  it("edits and removes messages for every tab, and asks again with the edited question", async () => {
    for (const words of ["four", "begun"]) {
      await confirm(twin.getByRole("article").filter({ hasText: words }).getByLabel("Remove the message"));
    }
    await shows(page, ["one", "two", "second", "three", "third"]);
    await page.getByRole("article").filter({ hasText: "three" }).getByLabel("Edit").press("Enter");
    await page.getByLabel("Edited text").fill("3");
    await shows(page, ["one", "two", "second", "third"]);
    await page.getByRole("button", { name: "Ask again" }).click();
    const stream = await relay.next();
    assert.deepEqual(stream.texts, ["one\n\ntwo", "second", "3"]);
    stream.end("3rd");
    await shows(twin, ["one", "two", "second", "3", "3rd"]);
  });

  it("keeps each tab's draft over a reload, and when its tab closes", async () => {
    await box(page).fill("mine");
    await box(twin).fill("yours");
    await page.reload();
    assert.equal(await box(page).inputValue(), "mine");
    await twin.close();
    await exchange(page, "mine", "fine");
    assert.equal(await box(page).inputValue(), "");
    twin = await twinOf(page);
    assert.equal(await box(twin).inputValue(), "yours");
  });

  it("lets a delete stand while another tab is answering, and saves that tab's draft", async () => {
    const entry = entryOf(page);
    await say(page, "more");
    const stream = await relay.next();
    stream.write("and");
    await box(page).fill("not yet sent");
    await confirm(twin.locator(".history .current").getByRole("button"));
    await page.getByText("Ask anything").waitFor();
    await eventually("the answer has stopped", () => stream.isClosed);
    assert.equal(await box(page).inputValue(), "not yet sent");
    await twin.close();
    await page.reload();
    assert.equal(await page.evaluate((name) => localStorage.getItem(name), entry), null);
  });

  it("keeps an answer when another try fails, and every try that gave one", async () => {
    await newChat(page);
    const { answer } = await exchange(page, "Why?", "Because.");
    const again = async () => {
      await answer.getByLabel("Answer again").click();
      return relay.next();
    };
    (await again()).refuse("node b is down");
    await answer.getByRole("alert").getByText("node b is down").waitFor();
    await shows(page, ["Why?", "Because."]);

    const broken = await again();
    broken.write("Well");
    await answer.getByText("Well").waitFor();
    broken.cut();
    await answer.getByText("2 of 2").waitFor();
    await page.reload();
    await answer.getByLabel("Earlier try").click();
    await shows(page, ["Why?", "Because."]);
    assert.deepEqual((await exchange(page, "So?", "So.")).stream.texts, ["Why?", "Because.", "So?"]);
  });

  it("keeps a conversation's model when that fails or goes, and when another chat takes another", async () => {
    const [own, other] = relay.status.instances.map(({ model }) => model);
    const [chooser, address] = [page.getByLabel("Model", { exact: true }), page.url()];
    await newChat(page);
    await chooser.selectOption(other);
    await page.goto(address);
    const [failed] = relay.status.instances;
    Object.assign(failed, { state: "failed", error: "its runner crashed" });
    await page.getByText("its runner crashed").waitFor();
    assert.equal((await exchange(page, "Now?", "No.")).stream.body.model, own);
    relay.status.instances.shift();
    await page.reload();
    assert.equal((await exchange(page, "And now?", "No.")).stream.body.model, own);
    await chooser.selectOption(other);
    assert.equal((await exchange(page, "You?", "Yes.")).stream.body.model, other);
  });

  it("says when the browser has no room, and saves by itself once it has", async () => {
    await newChat(page);
    await page.evaluate(() => {
      for (let length = 2 ** 22; length >= 1; length /= 2) {
        try {
          localStorage.setItem(`filler${length}`, "x".repeat(length));
        } catch {}
      }
    });
    await exchange(page, "Is there room?", "Soon.");
    await page.getByText("This conversation is not saved").waitFor();
    await page.evaluate(() => localStorage.removeItem(`filler${2 ** 22}`));
    await page.getByText("This conversation is not saved").waitFor({ state: "detached" });
    await page.reload();
    await shows(page, ["Is there room?", "Soon."]);
  });

  it("opens all that version 0.1 of the page stored, and changes none of it", async () => {
    const released = JSON.parse(readFileSync(fixture("state/dashboard-1.json"), "utf8"));
    await page.evaluate((all) => {
      localStorage.clear();
      Object.assign(localStorage, all);
    }, released);
    await page.reload();
    assert.equal(await page.locator("html").getAttribute("data-theme"), released["pyrosome.theme"]);

    const entries = Object.keys(released).filter((name) => name.includes(".conversation."));
    const stored = entries.map((name) => JSON.parse(released[name]));
    assert.equal(stored.length, 2);
    for (const { title, messages } of stored) {
      await page.getByRole("link", { name: title }).click();
      await shows(
        page,
        messages.map(({ content }) => content.replaceAll("**", "")),
      );
      for (const [index, { reasoning, failover, error, timings, ending }] of messages.entries()) {
        const turn = page.getByRole("article").nth(index);
        if (reasoning) await turn.getByText("Reasoning").click();
        const facts = [reasoning, failover, error?.replaceAll("`", ""), timings && `${timings.predicted_n} tokens`];
        for (const fact of [...facts, ending === "stopped" && ending].filter(Boolean))
          await turn.getByText(fact).waitFor();
      }
      assert.equal(await page.getByLabel("Model", { exact: true }).inputValue(), messages.at(-1).model);
    }
    assert.deepEqual(await page.evaluate(() => ({ ...localStorage })), released);

    const { stream } = await exchange(page, "And today?", "The same.");
    const { system, temperature, top_p, max_tokens, seed, extra } = JSON.parse(released["pyrosome.settings"]);
    const numbers = Object.entries({ temperature, top_p, max_tokens, seed }).map(([name, one]) => [name, Number(one)]);
    assert.deepEqual({ ...stream.body, ...Object.fromEntries(numbers), ...JSON.parse(extra) }, stream.body);
    assert.equal(stream.texts[0], system);

    const download = page.waitForEvent("download");
    await page.getByLabel("Export the conversation").click();
    const { messages } = JSON.parse(await text(await (await download).createReadStream()));
    assert.deepEqual(
      messages.slice(0, -2).map(({ id, revision, ...rest }) => rest),
      stored.at(-1).messages,
    );
  });

  it("met no script error, broke no policy and asked no other host", () => assert.deepEqual(relay.faults, []));
}
