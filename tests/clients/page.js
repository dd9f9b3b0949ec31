// Drives the live page in Chromium. Takes its link, Chromium's path, and a folder for screenshots.
// Expects job 1 to be a sample that met a name with markup, and job 2 to be running.

import assert from "node:assert/strict";
import { createServer } from "node:http";
import { chromium } from "playwright-core";

const [link, executablePath, folder] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
const problems = [];
page.on("pageerror", (error) => problems.push(error.message));
page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
page.on("dialog", (dialog) => dialog.accept());

await page.goto(link);
await page.getByText("<img src=x>:").first().waitFor();
assert.equal(await page.locator("img").count(), 0);
await page.locator(".rate polyline[points*=' ']").waitFor({ state: "attached" });
for (const colorScheme of ["light", "dark"]) {
  await page.emulateMedia({ colorScheme });
  await page.screenshot({ path: `${folder}/${colorScheme}.png`, fullPage: true });
}

const site = createServer((_, response) => response.end("<p>another site</p>")).listen(0, "127.0.0.1");
const other = await browser.newPage();
await other.goto(`http://127.0.0.1:${site.address().port}/`);
const couldRead = await other.evaluate(async (origin) => {
  await fetch(`${origin}/v1/jobs/2/cancel`, { method: "POST", mode: "no-cors", credentials: "include" });
  return fetch(`${origin}/metrics`).then(() => true, () => false);
}, new URL(link).origin);
assert.equal(couldRead, false);
await other.close();
site.close();

for (const [button, state] of [["Pause", "paused"], ["Resume", "running"], ["Cancel", "cancelled"]]) {
  await page.getByRole("button", { name: button }).click();
  await page.locator(`.pill.${state}`).waitFor();
}
assert.deepEqual(problems, []);
await browser.close();
