import { scrollWithin } from "./keys.js";
