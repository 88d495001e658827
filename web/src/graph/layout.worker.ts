import { layOutGroup } from "./layout";

self.onmessage = (event) => self.postMessage(layOutGroup(event.data));
