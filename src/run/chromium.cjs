// Written by crawlgate, and loaded through NODE_OPTIONS. It adds CRAWLGATE_CHROMIUM_FLAGS to the
// arguments of a Chromium that a driver such as Playwright starts, and leaves other commands alone.
"use strict";

const childProcess = require("child_process");

const KEYS = "--ignore-certificate-errors-spki-list=";
const CHOOSES_PROXY = /^--(proxy-server|proxy-pac-url|proxy-auto-detect)(=|$)/;
const flags = (process.env.CRAWLGATE_CHROMIUM_FLAGS || "").split(" ").filter(Boolean);

function isDrivenChromium(args) {
  const has = (start) => args.some((arg) => String(arg).startsWith(start));
  return has("--remote-debugging-") && has("--user-data-dir=");
}

function withFlags(args) {
  const isKeys = (arg) => String(arg).startsWith(KEYS);
  // Chromium reads only the last list of keys, so the script's and the gate's are joined.
  const keys = args.concat(flags).filter(isKeys).map((arg) => arg.slice(KEYS.length));
  // A proxy that the script itself names wins, as it does in every other client.
  const proxy = args.some((arg) => CHOOSES_PROXY.test(arg)) ? [] : flags;
  return args.concat(proxy).filter((arg) => !isKeys(arg)).concat(KEYS + keys.join(","));
}

if (flags.length > 0) {
  childProcess.spawn = new Proxy(childProcess.spawn, {
    apply(spawn, self, parameters) {
      const args = parameters[1];
      if (Array.isArray(args) && isDrivenChromium(args)) {
        parameters[1] = withFlags(args);
      }
      return Reflect.apply(spawn, self, parameters);
    },
  });
}
