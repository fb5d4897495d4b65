// An answer while it comes, and how it is shown.

import assert from "node:assert/strict";
import { after, before, it } from "node:test";
import { newChat, startRelay } from "./relay.js";
import { eventually, say, twinOf } from "./support.js";

export function answers(browser) {
  let relay, page;
  const begun = async (tab, question) => {
    const [answer, stream] = [await say(tab, question), await relay.next()];
    stream.write("So far");
    await answer.getByText("So far").waitFor();
    return { answer, stream };
  };
  /** In a chat of its own, and sent a few characters at a time. */
  const shown = async (content, question = "Show me") => {
    await newChat(page);
    const [answer, stream] = [await say(page, question), await relay.next()];
    for (const piece of content.match(/[\s\S]{1,7}/g)) stream.write(piece);
    stream.end();
    await answer.getByText("2 tokens").waitFor();
    return answer.locator(".markdown");
  };

  before(async () => {
    relay = await startRelay(browser);
    page = relay.page;
  });
  after(() => relay?.close());

  it("keeps what has come over a reload, with no error", async () => {
    const { answer } = await begun(page, "Go");
    await page.reload();
    await answer.getByText("stopped").waitFor();
    await answer.getByText("So far").waitFor();
    assert.equal(await page.getByRole("alert").count(), 0);
  });

  it("stops on Escape outside the box, but not on one that closes a dialog", async () => {
    const { answer, stream } = await begun(page, "Go on");
    await page.getByRole("button", { name: "Settings" }).click();
    await page.keyboard.press("Escape");
    await page.getByRole("dialog").waitFor({ state: "detached" });
    stream.write(", so good");
    await answer.getByText("so good").click();
    await page.keyboard.press("Escape");
    await answer.getByText("stopped").waitFor();
    await eventually("the request has ended", () => stream.isClosed);
  });

  it("sends once on a double click, and does not stop", async () => {
    await page.getByRole("textbox", { name: "Message" }).fill("Twice");
    await page.getByRole("button", { name: "Send" }).dblclick({ delay: 40 });
    (await relay.next()).end("Once");
    await page.getByRole("article").filter({ hasText: "Once" }).getByText("2 tokens").waitFor();
    assert.equal(await page.getByText("Twice").count(), 1);
  });

  it("stays connected with six answers in two tabs, and gives all of them", async () => {
    const [twin, streams] = [await twinOf(page), []];
    for (const [index, tab] of [page, page, twin, twin, page, twin].entries()) {
      await newChat(tab);
      if (index < 4) streams.push((await begun(tab, `Question ${index}`)).stream);
      else await (await say(tab, `Question ${index}`)).getByText("4 answers at a time").waitFor();
    }
    await page.waitForResponse("**/v1/cluster");
    assert.equal(relay.waiting.length, 0);
    for (const index of [4, 5]) {
      streams.shift().end();
      streams.push(await relay.next());
      assert.deepEqual(streams.at(-1).texts, [`Question ${index}`]);
    }
    for (const stream of streams) stream.end();
    for (const tab of [page, twin]) await tab.getByText("2 tokens").waitFor();
    await twin.close();
  });

  it("leaves arithmetic, prices and ranges as they are, beside real emphasis", async () => {
    const plain = "2*3*4 = 24, a**2 + b**2, (x)*(y)*z, $5 or $10, and 5~10 or 20~30";
    const markdown = await shown(`${plain}: *yes*, **bold**, ~~no~~, 中**文**字, \`$a$\``);
    assert.equal((await markdown.textContent()).trim(), `${plain}: yes, bold, no, 中文字, $a$`);
    assert.deepEqual(await markdown.locator("em, strong, del, code, math").allTextContents(), [
      "yes",
      "bold",
      "no",
      "文",
      "$a$",
    ]);
  });

  it("typesets LaTeX in all four kinds of delimiters, and shows the source of what it cannot read", async () => {
    const markdown = await shown(
      String.raw`Take \(a_1 * b_1\) and $x^2 < \textbf{y}$:
\[
\frac{1}{2}
=
\sqrt{z}
\]
$$\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}$$

\(\nonsense{<b>}\) \(\href{javascript:alert(1)}{x}\)`,
    );
    const counts = ["math", "math[display=block]", "msub", "msup", "mfrac", "msqrt", "mtd", "h1, em, b, [href]"];
    assert.deepEqual(await Promise.all(counts.map((one) => markdown.locator(one).count())), [4, 2, 2, 1, 1, 1, 4, 0]);
    assert.equal(await markdown.locator("code").first().textContent(), String.raw`\(\nonsense{<b>}\)`);
  });

  it("sets Arabic from right to left, and the code and English beside it from left to right", async () => {
    const markdown = await shown("السماء زرقاء `f(x)`.\n\n- أولا\n\nThe sky is blue.", "لماذا السماء زرقاء؟");
    const directions = (all) => all.map((element) => getComputedStyle(element).direction);
    assert.deepEqual(await markdown.locator("p, code, li").evaluateAll(directions), ["rtl", "ltr", "rtl", "ltr"]);
    assert.deepEqual(await page.locator(".bubble").evaluateAll(directions), ["rtl"]);
  });

  it("shows tool calls, also after a reload", async () => {
    const [answer, stream] = [await say(page, "Weather?"), await relay.next()];
    stream.write({ tool_calls: [{ index: 0, function: { name: "weather", arguments: '{"city": ' } }] });
    stream.end({
      tool_calls: [
        { index: 0, function: { arguments: '"<Oslo>"}' } },
        { index: 1, function: { name: "time", arguments: "{}" } },
      ],
    });
    await answer.getByText("2 tokens").waitFor();
    await page.reload();
    await answer.waitFor();
    assert.deepEqual(await answer.locator(".call code").allTextContents(), [
      "weather",
      '{"city": "<Oslo>"}',
      "time",
      "{}",
    ]);
  });

  it("met no script error, broke no policy and asked no other host", () => assert.deepEqual(relay.faults, []));
}
