// Serves the page from disk, so that a change needs no build: in front of a node, or of imagined machines.

import { readFile } from "node:fs/promises";
import { createServer, request as forward } from "node:http";
import { extname } from "node:path";
import { imaginedAnswer } from "./imagined.js";

const TYPES = { ".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml" };
const [target = "4", port = "0"] = process.argv.slice(2);

const server = createServer(async (request, response) => {
  const { pathname } = new URL(request.url, "http://localhost");
  const file = pathname === "/" ? "index.html" : pathname.match(/^\/dashboard\/(.+)/)?.[1];
  if (file) {
    const body = await readFile(new URL(`../page/${file}`, import.meta.url)).catch(() => undefined);
    response.writeHead(body ? 200 : 404, { "content-type": TYPES[extname(file)] ?? "text/plain" }).end(body);
  } else if (/^\d+$/.test(target)) {
    const body = imaginedAnswer(Number(target), pathname);
    response.writeHead(body ? 200 : 404).end(body);
  } else {
    const { method, headers } = request;
    const onward = forward(target, { path: request.url, method, headers }, (answer) => {
      answer.pipe(response.writeHead(answer.statusCode, answer.headers));
    });
    request.pipe(onward.on("error", () => response.destroy()));
    response.on("close", () => onward.destroy());
  }
});
server.listen(Number(port), "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}/`));
