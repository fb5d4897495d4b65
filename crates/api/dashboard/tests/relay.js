// A real node's page, with answers that a test writes piece by piece over real connections.

import { request as forward } from "node:http";
import { json } from "node:stream/consumers";
import { imaginedStatus } from "./imagined.js";
import { eventually, listen, openPage, serve } from "./support.js";

function streamTo(response, body) {
  const send = (chunk) => response.write(`data: ${JSON.stringify(chunk)}\n\n`);
  const stream = {
    body,
    texts: body.messages.map((message) => message.content),
    isClosed: false,
    write: (delta) => send({ choices: [{ delta: typeof delta === "string" ? { content: delta } : delta }] }),
    end(delta = "") {
      stream.write(delta);
      send({ choices: [{ finish_reason: "stop" }], timings: { predicted_n: 2 } });
      response.end();
    },
    refuse: (message) => response.writeHead(503).end(JSON.stringify({ error: { message } })),
    cut: () => response.destroy(),
  };
  response.on("close", () => Object.assign(stream, { isClosed: true }));
  return stream;
}

/** `status` may be changed. `next` gives the oldest request for an answer that has not been taken. */
export async function startRelay(browser) {
  const node = await serve("relayed", ["--no-worker"]);
  const relay = { status: imaginedStatus(2), waiting: [] };
  const server = await listen(async (request, response) => {
    const { url: path, method, headers } = request;
    if (path === "/v1/chat/completions") return relay.waiting.push(streamTo(response, await json(request)));
    if (path === "/v1/cluster") return response.end(JSON.stringify(relay.status));
    const onward = forward(node.url, { path, method, headers }, (answer) => {
      answer.pipe(response.writeHead(answer.statusCode, answer.headers));
    });
    request.pipe(onward.on("error", () => response.destroy()));
  });
  const { page, faults } = await openPage(await browser, server.url);
  await page.goto(`${server.url}/#/chat`);
  const close = async () => {
    await page.context().close();
    server.close();
    await node.kill();
  };
  const next = () => eventually("an answer is asked for", () => relay.waiting.shift());
  return Object.assign(relay, { page, faults, next, close });
}

export async function newChat(page) {
  await page.getByRole("link", { name: "New chat" }).click();
  await page.getByText("Ask anything").waitFor();
}
