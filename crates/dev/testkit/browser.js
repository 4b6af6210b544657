// browser.js CHROMIUM PAGE [STEP...]: uses a page as a person would, and prints what it showed as JSON.
// A step is an action's name, a space and its argument. With SCREENSHOTS=PREFIX it also saves screenshots.
"use strict";
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

/** @typedef {import("playwright-core").Page} Page */

/** Runs in the page. */
function look() {
  const all = (/** @type {string} */ selector) => [...document.querySelectorAll(selector)].filter((found) => found.checkVisibility());
  const text = (/** @type {string} */ selector) => all(selector)[0]?.textContent;
  const rowsOf = (/** @type {Element} */ table) => {
    const headings = [...table.querySelectorAll("th")].map((heading) => heading.textContent);
    const figure = (/** @type {HTMLElement} */ cell) => (cell.dataset.value ? Number(cell.dataset.value) : cell.textContent?.replace(/^[▾▸]/, ""));
    return [...table.querySelectorAll("tbody tr")].map((row) => Object.fromEntries([...row.querySelectorAll("td")].map((cell, index) => [headings[index], figure(cell)])));
  };
  const isInSight = (/** @type {Element} */ row) => {
    const [inner, outer] = [row, row.closest(".scroll") ?? row].map((box) => box.getBoundingClientRect());
    return inner.top >= outer.top && inner.bottom <= outer.bottom;
  };
  const focused = document.activeElement;
  return {
    fragment: location.hash,
    filters: text(".selected code") ?? "",
    selected: text(".selected"),
    matched: text(".matched"),
    pointed: text(".flame .pointed"),
    chosen: text(".details h3 code"),
    focused: { text: focused?.textContent, top: focused?.getBoundingClientRect().top, width: focused instanceof HTMLElement && focused.style.width },
    boxes: all(".boxes button").map((box) => [box.ariaLabel, box.getAttribute("style")]),
    threads: all(".track span").map((name) => name.textContent),
    tables: Object.fromEntries(all("table").map((table) => [table.closest("[aria-label]")?.ariaLabel, rowsOf(table)])),
    costliestInSight: all(".costliest").map(isInSight),
    scrollY,
  };
}

/** Waits until the page is drawn, and gives its age. @param {Page} page */
async function drawn(page) {
  await page.waitForFunction(() => !document.body.ariaBusy);
  return page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now())))));
}

/** @param {Page} page @param {unknown[]} seen @returns {Record<string, (argument: string) => Promise<unknown>>} */
const actions = (page, seen) => ({
  see: async () => seen.push(await page.evaluate(look)),
  click: (selector) => page.locator(selector).first().click(),
  "double-click": (selector) => page.locator(selector).first().dblclick(),
  type: (text) => page.keyboard.type(text),
  back: () => page.goBack(),
  press: async (keys) => {
    for (const key of keys.split(" ")) await page.keyboard.press(key);
  },
  "tab-to": async (selector) => {
    const target = page.locator(selector).first();
    for (let presses = 0; !(await target.evaluate((wanted) => wanted === document.activeElement)); presses++) {
      if (presses > 1000) throw new Error(`Tab does not reach ${selector}`);
      await page.keyboard.press("Tab");
    }
  },
  // Between two fractions of the timeline.
  drag: async (fractions) => {
    await page.locator(".surface").scrollIntoViewIfNeeded();
    const { x, y, width, height } = (await page.locator(".surface").boundingBox()) ?? { x: 0, y: 0, width: 0, height: 0 };
    const [from, to] = fractions.split(" ").map((part) => x + width * Number(part));
    await page.mouse.move(from, y + height / 2);
    await page.mouse.down();
    await page.mouse.move(to, y + height / 2, { steps: 3 });
    await page.mouse.up();
  },
  wheel: async (selector) => {
    await page.locator(selector).first().hover();
    const before = await page.evaluate(() => scrollY);
    await page.mouse.wheel(0, 200);
    await page.waitForFunction((before) => scrollY > before, before);
  },
  // Loads it afresh, with this fragment or else the one that it has.
  open: async (fragment) => {
    const url = fragment ? page.url().split("#")[0] + fragment : page.url();
    await page.goto("about:blank");
    await page.goto(url);
    await drawn(page);
  },
  // The milliseconds from a new fragment until it is drawn.
  time: async (fragment) => {
    const start = await page.evaluate((fragment) => {
      const now = performance.now();
      location.hash = fragment;
      return now;
    }, fragment);
    seen.push(Number(await drawn(page)) - start);
  },
});

/** @param {Page} page */
async function inEachWindow(page) {
  const looks = [];
  for (const colorScheme of /** @type {const} */ (["dark", "light"])) {
    for (const width of [390, 920, 1280]) {
      await page.setViewportSize({ width, height: 900 });
      await page.emulateMedia({ colorScheme });
      await drawn(page);
      if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}-${width}-${colorScheme}.png`, fullPage: true });
      const fit = await page.evaluate(() => ({
        background: getComputedStyle(document.body).backgroundColor,
        overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
        namesOutOfSight: [...document.querySelectorAll(":not(.listing) > .scroll tr")].filter((row) => (row.querySelector(".text")?.getBoundingClientRect().left ?? 0) > innerWidth / 2 && innerWidth < 700).length,
      }));
      looks.push({ width, ...fit });
    }
  }
  return looks;
}

async function main() {
  const [executablePath, file, ...steps] = process.argv.slice(2);
  const browser = await chromium.launch({ executablePath });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, offline: true });
    page.setDefaultTimeout(Number(process.env.PATIENCE_MS ?? 120_000));
    /** @type {string[]} */
    const complaints = [];
    page.on("pageerror", (error) => console.error(complaints[complaints.push(error.stack ?? error.message) - 1]));
    page.on("console", (message) => complaints.push(message.text()));
    page.on("request", (request) => request.isNavigationRequest() || complaints.push(request.url()));
    await page.goto(pathToFileURL(file).href);
    const openMs = await drawn(page);
    /** @type {unknown[]} */
    const seen = [];
    for (const step of steps) await actions(page, seen)[step.split(" ")[0]](step.replace(/^\S+ ?/, ""));
    const looks = await inEachWindow(page);
    const contents = await page.evaluate(() => ({
      sections: Object.fromEntries([...document.querySelectorAll("section")].map((section) => [section.dataset.title, section.innerText])),
      header: document.querySelector("header")?.innerText,
      charts: [...document.querySelectorAll("figure")].map((figure) => ({
        title: figure.querySelector("h3")?.textContent,
        marks: figure.querySelectorAll("rect, circle").length,
        across: [...figure.querySelectorAll(".chart text:not([class])")].map((label) => label.textContent),
        up: [...figure.querySelectorAll("text.up")].map((label) => label.textContent),
        scale: figure.querySelector(".scale")?.textContent,
        words: figure.querySelector("[data-words]")?.getAttribute("data-words"),
      })),
      foreign: document.querySelectorAll("img, iframe, object, [onerror]").length,
    }));
    console.log(JSON.stringify({ openMs, complaints, looks, seen, ...contents }));
  } finally {
    await browser.close();
  }
}

void main();
