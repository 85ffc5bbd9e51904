// Serves dist/ on localhost, where browsers allow WebGPU without a certificate.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join, normalize } from "node:path";
import { fileURLToPath } from "node:url";

/** @type {Record<string, string>} */
const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".wasm": "application/wasm",
};

/**
 * @param {number} port 0 takes any that is free.
 * @returns {Promise<{ url: string, close(): void }>}
 */
export function serve(port, folder = fileURLToPath(new URL("../dist", import.meta.url))) {
  const server = createServer(async (request, response) => {
    try {
      const { pathname } = new URL(request.url ?? "/", "http://localhost");
      const path = normalize(pathname === "/" ? "/index.html" : pathname);
      const body = await readFile(join(folder, path));
      response.writeHead(200, { "content-type": TYPES[extname(path)] ?? "text/plain" }).end(body);
    } catch {
      response.writeHead(404).end("not found");
    }
  });
  return new Promise((resolve, reject) => {
    server.on("error", reject).listen(port, "127.0.0.1", () => {
      const address = /** @type {import("node:net").AddressInfo} */ (server.address());
      resolve({ url: `http://localhost:${address.port}/`, close: () => server.close() });
    });
  });
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  try {
    console.log(`The demo is at ${(await serve(Number(process.env.PORT ?? 8080))).url}`);
  } catch (error) {
    console.error(`${error}\nSet PORT to serve on another port.`);
    process.exit(1);
  }
}
