// Prints the pages that a page links to: node crawl.mjs URL

const get = async (url) => (await fetch(url)).text();

const start = process.argv[2];
for (const [, link] of (await get(start)).matchAll(/<a href="([^"]+)"/g)) {
  console.log(await get(new URL(link, start)));
}
