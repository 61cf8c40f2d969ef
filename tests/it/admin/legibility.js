(() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  // Of colours laid over each other, the lowest first.
  const luminance = (colors) => {
    for (pixel.fillStyle of ["white", ...colors]) pixel.fillRect(0, 0, 1, 1);
    const linear = (it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pixel.getImageData(0, 0, 1, 1).data].map((it) => linear(it / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const backgrounds = (it) => (it ? [...backgrounds(it.parentElement), getComputedStyle(it).backgroundColor] : []);
  const contrast = (it) => {
    const [text, ground] = [[getComputedStyle(it).color], []].map((top) => luminance([...backgrounds(it), ...top]));
    return (Math.max(text, ground) + 0.05) / (Math.min(text, ground) + 0.05);
  };
  const hasText = (it) => [...it.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  const shown = [...document.querySelectorAll("html, body, body :not(thead, thead *, svg *, input)")].filter((it) => it.checkVisibility());
  return [
    ...shown.filter((it) => it.scrollWidth > it.clientWidth + 1 && it.clientWidth > 0).map((it) => `too wide: ${it.outerHTML.slice(0, 80)}`),
    ...shown.filter((it) => hasText(it) && contrast(it) < 4.5).map((it) => `too faint: ${it.outerHTML.slice(0, 80)}`),
  ];
})()
