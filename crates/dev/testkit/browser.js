// browser.js CHROMIUM PAGE [PREFIX]: uses a page as a person would, and prints what happened as JSON.
// With a prefix it also saves screenshots.
"use strict";
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

/** @param {import("playwright-core").Page} page */
async function useFlameGraph(page) {
  const pointed = () => page.locator(".pointed").innerText();
  const focusedWidth = () => page.evaluate(() => /** @type {HTMLElement} */ (document.activeElement).style.width);
  await page.keyboard.press("/");
  await page.keyboard.type("main");
  const matched = await page.locator(".matched").innerText();
  const marked = await page.locator(".boxes .match").count();
  await page.keyboard.press("Tab");
  await page.keyboard.press("Tab");
  const path = [await pointed()];
  for (let depth = 0; depth < 12; depth++) {
    await page.keyboard.press("ArrowDown");
    path.push(await pointed());
  }
  const widths = [await focusedWidth()];
  for (const key of ["Enter", "Escape"]) {
    await page.keyboard.press(key);
    widths.push(await focusedWidth());
  }
  return { matched, marked, path, widths };
}

/** Sorts the first table by its first column, twice, and gives the first value each time.
 * @param {import("playwright-core").Page} page */
async function useTable(page) {
  const table = page.locator(".figures").first();
  const firsts = [];
  await table.locator("th button").first().focus();
  for (let round = 0; round < 2; round++) {
    await page.keyboard.press("Enter");
    firsts.push(Number(await table.locator("tbody td").first().getAttribute("data-value")));
  }
  return firsts;
}

async function main() {
  const [executablePath, file, prefix] = process.argv.slice(2);
  const browser = await chromium.launch({ executablePath });
  const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, offline: true });
  page.setDefaultTimeout(120_000);
  /** @type {string[]} */
  const complaints = [];
  page.on("pageerror", (error) => complaints.push(error.message));
  page.on("console", (message) => complaints.push(message.text()));
  page.on("request", (request) => request.isNavigationRequest() || complaints.push(request.url()));
  await page.goto(pathToFileURL(file).href);
  const openMs = await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now())))));

  /** @type {Record<string, {background: string, overflow: number}>} */
  const looks = {};
  for (const [name, width, colorScheme] of /** @type {const} */ ([["narrow", 380, "light"], ["dark", 1280, "dark"], ["light", 1280, "light"]])) {
    await page.setViewportSize({ width, height: 900 });
    await page.emulateMedia({ colorScheme });
    if (prefix) await page.screenshot({ path: `${prefix}-${name}.png`, fullPage: true });
    looks[name] = await page.evaluate(() => ({
      background: getComputedStyle(document.body).backgroundColor,
      overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    }));
  }
  const contents = await page.evaluate(() => ({
    sections: Object.fromEntries([...document.querySelectorAll("section")].map((it) => [it.querySelector("h2")?.textContent, it.textContent])),
    text: document.body.innerText,
    charts: [...document.querySelectorAll("figure")].map((it) => [it.querySelector("h3")?.textContent, it.querySelectorAll("rect, circle").length]),
    foreign: document.querySelectorAll("img, iframe, object, [onerror]").length,
  }));
  const flame = (await page.locator(".flame").count()) ? await useFlameGraph(page) : null;
  const sorted = await useTable(page);
  await browser.close();
  console.log(JSON.stringify({ openMs, complaints, looks, ...contents, flame, sorted }));
}

void main();
